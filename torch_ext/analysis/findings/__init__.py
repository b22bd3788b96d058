"""The usual causes of a slow or growing job. Each file here is a kind of finding, and defines ``CHECK``."""

import functools
import importlib
import pkgutil

from ..finding import Check


@functools.cache
def checks() -> dict[str, Check]:
    kinds = (module.name for module in pkgutil.iter_modules(__path__))
    return {kind: importlib.import_module(f".{kind}", __name__).CHECK for kind in kinds}
