"""Words the failure of a library in a few lines, and leaves the compiler's pages in a log."""

import re
import sys
from pathlib import Path

from .._torch import releases
from . import recipe

_READING = "reading, comparing and converting saved profiles and traces"


def explain(library: recipe.Library, verb: str, output: str, log: Path) -> RuntimeError:
    """``verb`` is what could not be done, and ``output`` what the compiler or the loader said."""
    import torch

    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text(output, encoding="utf-8")
    found = re.search(r"(?:error|undefined symbol|[Ss]ymbol not found)\b:.*", output)
    cause = found[0] if found else output.strip().rpartition("\n")[2]
    if releases.installed() > releases.NEWEST:
        advice = (
            f"This torch is newer than any that this torch_ext knows ({releases.known_range()}). "
            "Upgrade torch_ext, or install one of those."
        )
    else:
        advice = "The compiler must support C++20. `torch-ext doctor` checks it and the other parts."
    others = [other.purpose for other in recipe.libraries_for() if other != library]
    python = "{}.{}".format(*sys.version_info)
    return RuntimeError(
        f"torch_ext could not {verb} its {library.name} library for torch {torch.__version__} on Python "
        f"{python}, so {library.purpose} will not work.\n"
        f"Cause: {cause[:200]}\n"
        f"Full log: {log}\n"
        f"{advice}\n"
        f"These do not need that library: {'; '.join([*others, _READING])}."
    )
