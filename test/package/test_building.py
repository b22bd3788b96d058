"""The first-use build, on a library small enough to compile in a second."""

import os
import signal
import subprocess
import sys
import time

import pytest

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tiny", "%s", -1, 0, 0, 0, 0, 0};
PyMODINIT_FUNC PyInit__tiny() { return PyModule_Create(&definition); }
"""
# torch takes seconds to import, and the build asks it only for its version and its folder.
LOAD = """
import pathlib, sys, threading, types
from torch_ext import _native
sys.modules["torch"] = types.SimpleNamespace(
    __version__=sys.argv[1], version=types.SimpleNamespace(git_version=""), __file__="/none/__init__.py"
)
_native.recipe.SOURCE_ROOT = pathlib.Path.cwd()
_native.recipe.LIBRARIES["tiny"] = _native.recipe.Library("tiny", ("tiny",))
without_torch = [flag for flag in _native.recipe.link_flags() if flag[:2] not in ("-l", "-L")]
_native.recipe.link_flags = lambda: without_torch
_native._locks["tiny"] = threading.Lock()
print(_native.load("tiny").__doc__)
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a $pace: é"
    (folder / "tiny").mkdir(parents=True)
    (folder / "tiny" / "tiny.cpp").write_text(SOURCE % "first")
    return folder


def start(project, torch="2.13", **environment):
    return subprocess.Popen(
        [sys.executable, "-c", LOAD, torch],
        cwd=project,
        env=os.environ | {"TORCH_EXT_CACHE_DIR": str(project / "cache")} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def output(process):
    return process.communicate(timeout=120)[0]


def test_racing_processes_build_once_and_a_change_builds_again(project):
    outputs = [output(process) for process in [start(project) for _ in range(4)]]
    assert all(text.endswith("first\n") for text in outputs)
    assert sum("compiling" in text for text in outputs) == 1
    assert output(start(project, CXX="none")) == "first\n"
    assert "compiling" in output(start(project, torch="2.14"))
    (project / "tiny" / "tiny.cpp").write_text(SOURCE % "second")
    assert output(start(project)).endswith("second\n")


def test_a_killed_build_holds_up_nobody(project):
    hanging = project / "hanging-compiler"
    hanging.write_text(
        f"#!/bin/sh\necho $$ > '{project}/pid.tmp'\nmv '{project}/pid.tmp' '{project}/pid'\nexec sleep 100\n"
    )
    hanging.chmod(0o755)
    victim = start(project, CXX=f"'{hanging}'")
    while not (project / "pid").exists():
        assert victim.poll() is None
        time.sleep(0.02)
    victim.kill()  # its compiler lives on
    try:
        assert output(start(project)).endswith("first\n")
    finally:
        os.kill(int((project / "pid").read_text()), signal.SIGKILL)
        output(victim)


def test_errors_say_what_to_do(project):
    assert "apt install g++" in output(start(project, PATH="", CXX=""))
    assert "Set TORCH_EXT_CACHE_DIR" in output(
        start(project, TORCH_EXT_CACHE_DIR=str(project / "tiny/tiny.cpp/x"))
    )
    (project / "tiny" / "tiny.cpp").write_text("#error this does not compile")
    assert "this does not compile" in output(start(project))
