"""The import, and the first build of each library."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from harness import show, spread

from torch_ext._native import recipe


def seconds(statement: str, setup: str = "pass", **environment: str) -> float:
    code = (
        f"import time; {setup}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment))


if __name__ == "__main__":
    imports = 1000 * np.array([seconds("import torch_ext") for _ in range(20)])
    show("import torch_ext", spread(imports), 20, unit="ms")
    for library in recipe.libraries_for():
        with tempfile.TemporaryDirectory() as cache:
            build = f"from torch_ext import _native; _native.load({library.name!r})"
            taken = seconds(build, "import torch", TORCH_EXT_CACHE_DIR=cache, MAX_JOBS="2")
        show(f"first build of the {library.name} library on 2 cores", taken, 120, unit="s")
