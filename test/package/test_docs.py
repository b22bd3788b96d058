import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

import torch_ext

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs" / "source"
# docs/source/torch_ext.rst tells users that these are not public. Any other module is.
INTERNAL = {
    "analysis",
    "capture",
    "cli",
    "emulator",
    "events",
    "formats",
    "passes",
    "remote",
    "report",
    "result",
}


def public_modules(package=torch_ext):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_") and not (package is torch_ext and found.name in INTERNAL):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def summarized():
    names = set()
    for page in DOCS.glob("*.rst"):
        module = ""
        pattern = r"^\.\. (?:current|auto|)module:: (\S+)|^\.\. autosummary::\n((?:(?: .*)?\n)+)"
        for current, block in re.findall(pattern, page.read_text(), re.MULTILINE):
            module = current or module
            if ":toctree:" in block:
                names |= {f"{module}.{name}" for name in re.findall(r"^ +([\w.]+)$", block, re.MULTILINE)}
    return names


@pytest.mark.parametrize("module", list(public_modules()), ids=lambda module: module.__name__)
def test_every_public_name_has_an_entry_and_a_docstring(module):
    defined_here = {
        name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
    }
    assert {name for name in defined_here if not name.startswith("_")} <= set(module.__all__)
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert {f"{module.__name__}.{name}" for name in names} <= summarized()
    assert all(getattr(module, name).__doc__ for name in names)


def test_every_column_is_described():
    from torch_ext.events.schema import SCHEMA

    assert set(SCHEMA.names) <= set(re.findall(r"``(\w+)``", (DOCS / "events.rst").read_text()))


def test_the_examples_of_the_manual_run(run_python):
    """Each page's examples run in order, as one script."""
    pages = [re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)]
    for name in ("profiling", "layers", "mps", "limits", "events"):
        blocks = re.findall(r"code-block:: python\n((?:(?: .*)?\n)+)", (DOCS / f"{name}.rst").read_text())
        pages.append(map(textwrap.dedent, blocks))
    scripts = ["\n".join(page) for page in pages]
    assert all(scripts)
    result = run_python(f"for script in {scripts!r}:\n    exec(script, {{'__name__': '__main__'}})")
    assert "Warning" not in result.stderr
