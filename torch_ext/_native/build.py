"""Compiles a library at first use.

``cpp_extension.load`` is not used: it waits for ever on the lock file of a killed build, and it loads the
library from the folder that it builds in.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path

import filelock
import ninja
from ninja import ninja_syntax

from . import failure, recipe


def build(library: recipe.Library, target: Path) -> None:
    """Makes ``target`` exist. Any number of processes may call this at once."""
    cache = target.parents[1]
    place = hashlib.sha256(f"{recipe.abi()} {recipe.SOURCE_ROOT}".encode()).hexdigest()[:16]
    workshop = cache / "objects" / f"{library.name}_{place}"
    workshop.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(workshop / "lock"):  # the system releases it when its holder dies
        if target.exists():
            return
        compiler = find_compiler()
        print(
            f"torch_ext: compiling its {library.name} library for this torch. "
            f"This happens once; the result is kept in {cache}",
            file=sys.stderr,
            flush=True,
        )
        folder = _claim_objects(workshop)
        _write_ninja_file(library, compiler, folder)
        result = subprocess.run(
            [_find_ninja(), "-j", os.environ.get("MAX_JOBS") or str(min(os.cpu_count() or 1, 8))],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode == 0:
            target.parent.mkdir(exist_ok=True)
            with open(folder / "library", "rb") as built:
                os.fsync(built.fileno())
            os.replace(folder / "library", target)
        folder.rename(workshop / "idle")
        if result.returncode != 0:
            raise failure.explain(library, "compile", result.stdout, target.with_name("build.log"))


def _claim_objects(workshop: Path) -> Path:
    """A private folder, holding the objects of the last build that ran to its end.

    The compilers of a killed build may still be writing, so its folder is never used again.
    """
    for abandoned in workshop.glob("busy-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = workshop / f"busy-{uuid.uuid4().hex}"
    (workshop / "idle").mkdir(exist_ok=True)
    return (workshop / "idle").rename(folder)


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        cause = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found on PATH"
        raise RuntimeError(
            f"torch_ext needs a C++ compiler, and {cause}. Install one: `apt install g++` (Debian, Ubuntu), "
            "`dnf install gcc-c++` (Fedora) or `xcode-select --install` (macOS)."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError(
            "torch_ext needs Python's C headers, and Python.h was not found. Install them: "
            "`apt install python3-dev` (Debian, Ubuntu) or `dnf install python3-devel` (Fedora)."
        )
    return compiler


def _find_ninja() -> str:
    program = shutil.which("ninja", path=ninja.BIN_DIR or None) or shutil.which("ninja")
    if program is None:
        raise RuntimeError("torch_ext needs the ninja program to compile. Install it: `pip install ninja`.")
    return program


def _write_ninja_file(library: recipe.Library, compiler: list[str], folder: Path) -> None:
    def command(*words: str) -> str:
        return ninja_syntax.escape(shlex.join(words))

    flags = [*recipe.compile_flags(), f"-I{recipe.SOURCE_ROOT}", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    with open(folder / "build.ninja", "w", encoding="utf-8") as file:
        writer = ninja_syntax.Writer(file, width=sys.maxsize)  # type: ignore[arg-type]
        compile_command = f"{command(*compiler, *flags)} -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_command, description="$in", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{command(*compiler)} $in {command(*recipe.link_flags())} -o $out")
        objects = []
        # The largest first, so that no core is left to finish a long file alone.
        for source in sorted(library.sources(), key=lambda path: -path.stat().st_size):
            objects.append(str(source.relative_to(recipe.SOURCE_ROOT).with_suffix(".o")))
            writer.build(objects[-1:], "compile", [ninja_syntax.escape(str(source))])
        writer.build(["library"], "link", sorted(objects))
