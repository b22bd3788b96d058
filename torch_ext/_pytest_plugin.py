"""``pytest --emulate-mps`` and the ``mps_device`` fixture.

This loads in every pytest run of everyone who installs torch_ext, so it imports nothing until it is asked to.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

_VARIABLE = "TORCH_EXT_EMULATE_MPS"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch_ext").addoption(
        "--emulate-mps",
        action="store_true",
        help="give torch an emulated mps device, in subprocesses too. Does nothing where Metal works.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.emulate_mps:
        _request_device(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("emulate_mps"):
        _request_device(config)  # a plugin that a conftest.py names has missed the earlier hook
    if config.getoption("emulate_mps") or os.environ.get(_VARIABLE):
        _add_summary(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config) -> None:
    if config.getoption("emulate_mps"):
        _start_or_stop_the_run()


@pytest.fixture
def mps_device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """``torch.device("mps", 0)``: the real device where Metal works, and the emulated one elsewhere."""
    import torch

    from .emulator import emulate

    emulate()
    _add_summary(request.config)
    yield torch.device("mps", 0)
    torch.mps.synchronize()  # so that a hazard is charged to the test that caused it


def _request_device(config: pytest.Config) -> None:
    """Leaves ``import torch`` to the suite, which may set variables first, and has that start the device."""
    from importlib.metadata import entry_points

    from .emulator import switch

    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv(_VARIABLE, "1")
    environment.setattr(switch, "refusal_can_wait", True)
    autoloads = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    if "torch" in sys.modules or not autoloads or not entry_points(group="torch.backends", name="torch_ext"):
        _start_or_stop_the_run()


def _start_or_stop_the_run() -> None:
    from .emulator import emulate

    try:
        emulate()
    except RuntimeError as error:
        raise pytest.UsageError(f"--emulate-mps: {error}") from error


def _add_summary(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("torch_ext_summary"):
        config.pluginmanager.register(_Summary(), "torch_ext_summary")


class _Summary:
    """Lists at the end of the run what fell back to the CPU, and the hazards."""

    def __init__(self) -> None:
        from .emulator import is_emulated, reports

        self._is_emulated = is_emulated
        self._tallies = {"CPU fallbacks": reports.fallbacks, "Hazards": reports.hazards}
        self._first_test: dict[str, str] = {}
        self._workers_emulated = False

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        for tally in self._tallies.values():
            for name in list(tally):
                self._first_test.setdefault(name, nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput") and self._is_emulated():  # a pytest-xdist worker
            tallies = {title: dict(tally) for title, tally in self._tallies.items()}
            session.config.workeroutput["torch_ext"] = (tallies, self._first_test)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if report := getattr(node, "workeroutput", {}).get("torch_ext"):
            self._workers_emulated = True
            self._first_test |= report[1]
            for title, counts in report[0].items():
                self._tallies[title].update(counts)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._is_emulated() or self._workers_emulated):
            return
        terminalreporter.section("emulated mps device")
        for title, tally in self._tallies.items():
            terminalreporter.line(f"{title}:" if tally else f"{title}: none")
            for name, count in tally.most_common():
                where = f", first in {self._first_test[name]}" if name in self._first_test else ""
                terminalreporter.line(f"  {count} x {name}{where}")
