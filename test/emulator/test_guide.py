import re
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulator


def test_the_guides_examples_run(run_python):
    guide = Path(__file__).parents[2].joinpath("docs/source/emulator.rst").read_text()
    examples = re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", guide)
    assert len(examples) == 2
    assert run_python("".join(map(textwrap.dedent, examples))).stdout.startswith("MPS backend out of memory")
