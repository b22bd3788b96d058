"""Scripts that change the interpreter around them behave under ``torch-ext run`` as they do alone."""

import os
import sys

import pytest

import torch_ext

RUN = ("-m", "torch_ext", "run", "-o", "out.parquet")
COMMAND = (os.path.join(os.path.dirname(sys.executable), "torch-ext"), *RUN[2:])
WORK = "import sys, torch\ntorch.nn.Linear(2, 2)(torch.ones(2))\n"


def both(python, tmp_path, source, command=RUN, **modules):
    alone = python("job.py", job=source, **modules).result()
    profiled = python(*command, "job.py").result()
    assert (profiled.status, profiled.out) == (alone.status, alone.out), profiled.err
    assert "aten::addmm" in torch_ext.load(tmp_path / "out.parquet").table()
    return alone, profiled


@pytest.mark.parametrize("command", [RUN, COMMAND])
def test_files_beside_the_script_are_not_taken_for_the_profilers_imports(python, tmp_path, command):
    names = ("statistics", "pyarrow", "psutil", "pandas", "rich", "numexpr")
    alone, _ = both(python, tmp_path, WORK, command, **{name: f"print('{name} ran')" for name in names})
    assert alone.out == ""


@pytest.mark.parametrize("is_early", [True, False])
def test_the_script_gets_its_own_modules_under_names_that_the_profiler_uses(python, tmp_path, is_early):
    own = "import statistics, pyarrow\nprint(statistics.MINE, pyarrow.MINE)\n"
    later = "import atexit\natexit.register(lambda: print(__import__('statistics') is statistics))\n"
    source = (own + WORK if is_early else WORK + own) + later
    alone, _ = both(python, tmp_path, source, statistics="MINE = 1", pyarrow="MINE = 2")
    assert alone.out == "1 2\nTrue\n"


def test_a_module_that_the_command_imports_first_is_still_the_scripts(python):
    result = python(*RUN, "job.py", job="import argparse", argparse="print('mine')").result()
    assert (result.status, result.out) == (0, "mine\n"), result.err


@pytest.mark.parametrize("stream", ["Logger()", "None"])
@pytest.mark.parametrize("is_early", [True, False])
def test_the_standard_streams_may_be_anything_that_writes(python, tmp_path, stream, is_early):
    logger = f"""
import sys
class Logger:
    def write(self, text): pass
    def flush(self): pass
sys.stdout = sys.stderr = {stream}
"""
    load = "import os, torch_ext\nif os.path.exists('out.parquet'): torch_ext.load('out.parquet').table()"
    _, profiled = both(python, tmp_path, logger + WORK if is_early else WORK + logger)
    assert "Saved the profile" in profiled.err
    assert python("load.py", load=logger + load).result().status == 0


@pytest.mark.parametrize("action", ["sys.exit(3)", "sys.exit()", "sys.exit('why')", "{}[1]", "pass"])
def test_an_exception_hook_may_exit_or_fail(python, tmp_path, action):
    source = f"""{WORK}
import atexit
def hook(kind, error, traceback):
    print("fatal:", error)
    {action}
sys.excepthook = hook
atexit.register(lambda: print(repr(sys.last_value)))
raise ValueError("bad batch")
"""
    alone, profiled = both(python, tmp_path, source)
    assert alone.out == "fatal: bad batch\nValueError('bad batch')\n"
    assert all(line in profiled.err for line in alone.err.splitlines()) and "torch_ext/" not in profiled.err


@pytest.mark.parametrize("has_thread", [True, False])
def test_only_the_scripts_own_threads_make_a_fork_warn(python, tmp_path, has_thread):
    source = f"""{WORK}
import os, pickle, signal, threading, warnings
print(pickle.loads(pickle.dumps(signal.signal)) is signal.signal)
if {has_thread}:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
with warnings.catch_warnings(record=True) as caught:
    if not os.fork():
        os._exit(0)
print(len(caught))
"""
    alone, _ = both(python, tmp_path, source)
    assert alone.out == f"True\n{int(has_thread and sys.version_info >= (3, 12))}\n"
