"""The quick part of opinfo_sweep.py. It runs apart: torch's test library changes the process."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulator


def test_the_quick_sweep_finds_no_fault():
    command = [sys.executable, Path(__file__).with_name("opinfo_sweep.py"), "--quick"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\n0 faults in " in result.stdout
