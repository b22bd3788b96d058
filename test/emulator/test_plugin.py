import re
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.emulator


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options):
        (tmp_path / "test_library.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", "-q", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return (result.stdout + result.stderr).replace(f"{tmp_path}/", "")

    return run


SUITE = """
    import os, subprocess, sys, pytest
    os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"
    import torch

    pytestmark = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs a Mac")

    def test_float64():
        torch.ones(1, device="mps").double()

    def test_fallback():
        for _ in range(2):
            torch.ones(1, device="mps").mode()

    def test_race():
        batch = torch.ones(1)
        batch.to("mps", non_blocking=True)
        batch.zero_()
        torch.mps.synchronize()

    def test_subprocesses_inherit_it():
        assert os.environ["TORCH_EXT_EMULATE_MPS"] == "1"
"""


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_an_unchanged_suite_runs_on_the_device_and_gets_a_summary(run_pytest, options):
    output = run_pytest(SUITE, "--emulate-mps", *options)
    assert "1 failed, 3 passed" in output and "the MPS framework doesn't support float64" in output
    assert re.search(r"= emulated mps device =+\n(.*?)=", output, re.DOTALL)[1].splitlines() == [
        "CPU fallbacks:",
        "  2 x aten::mode, first in test_library.py::test_fallback",
        "Hazards:",
        "  1 x UploadRaceWarning at test_library.py:17, first in test_library.py::test_race",
    ]


def test_unasked_it_imports_nothing_and_the_fixture_is_enough(run_pytest):
    output = run_pytest("""
        import sys

        def test_unasked():
            assert not {"torch", "torch_ext.emulator", "numpy"} & set(sys.modules)

        def test_fixture(mps_device):
            import torch
            assert torch.ones(1, device=mps_device).device == mps_device
    """)
    assert "2 passed" in output and "CPU fallbacks: none\nHazards: none\n" in output


def test_a_refusal_stops_the_run_with_its_reason(run_pytest, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "3")
    output = run_pytest(SUITE, "--emulate-mps")
    assert "ERROR: --emulate-mps: invalid high watermark ratio 3" in output
    assert "skipped" not in output and "Traceback" not in output
