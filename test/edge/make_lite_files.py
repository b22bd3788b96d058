"""Saves the models of lite_models.py in lite_files/. Run it on torch 2.13, the oldest that has to load them.

The tests load these files on every release, as a user of torch 2.16 loads files that an older torch made.
"""

import functools
import gc
import linecache
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType

import lite_models
import torch

HERE = Path(__file__).resolve().parent
# The innermost folder comes first, since the others may hold it.
NEUTRAL_FOLDERS = {
    Path(torch.__file__).parent: "venv/site-packages/torch",
    Path(linecache.__file__).parent: "python",
    HERE: "test/edge",
}


@functools.cache
def neutral_name(file: str) -> str:
    folder = next((folder for folder in NEUTRAL_FOLDERS if Path(file).is_relative_to(folder)), None)
    if folder is None:
        return file
    name = f"{NEUTRAL_FOLDERS[folder]}/{Path(file).relative_to(folder).as_posix()}"
    # TorchScript reads a function's source through this cache. An entry with no time is never dropped.
    linecache.cache[name] = (0, None, linecache.getlines(file), name)
    return name


def hide_this_machines_folders() -> None:
    """Debug info names the file of each function, and for a traced model of each frame on the stack."""
    for each in gc.get_objects():
        if type(each) is FunctionType:
            each.__code__ = each.__code__.replace(co_filename=neutral_name(each.__code__.co_filename))


def save(name: str, module: torch.jit.ScriptModule, **options: bool) -> None:
    saved = module._save_to_buffer_for_lite_interpreter(**{"_save_mobile_debug_info": True} | options)
    (HERE / "lite_files" / f"{name}.ptl").write_bytes(saved)


def save_all() -> None:
    torch.manual_seed(0)
    for name in ("B", "C", "Coder", "Host", "Vision", "Waiting"):
        save(name, torch.jit.script(getattr(lite_models, name)()))
    save("C_without_debug_info", torch.jit.script(lite_models.C()), _save_mobile_debug_info=False)
    save("C_as_flatbuffer", torch.jit.script(lite_models.C()), _use_flatbuffer=True)
    save("Traced", torch.jit.trace(lite_models.Traced(), torch.ones(3, 4)))


if __name__ == "__main__":
    if not torch.__version__.startswith("2.13."):
        sys.exit(f"Run this on torch 2.13, not on {torch.__version__}: every release has to load the files.")
    warnings.simplefilter("ignore", DeprecationWarning)
    hide_this_machines_folders()
    # This frame began under the file's real name. A new thread's stack does not hold it.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(save_all).result()
