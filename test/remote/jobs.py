"""Jobs to capture, and stand-ins for servers. Everything is on loopback."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time

import torch

import torch_ext.debug.profiler as xp
from torch_ext.remote import listener, protocol, service
from torch_ext.remote.server import Server

# Below the range from which the system picks a port for any other socket, and apart for each test process.
_FIRST_PORT = 10_000 + os.getpid() % 100 * 200
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 200))


@contextlib.contextmanager
def training(device="cpu"):
    """Trains on another thread. Yields the losses so far."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses, errors, done = [], [], threading.Event()

    def train():
        try:
            for step in itertools.takewhile(lambda _: not done.wait(0.002), itertools.count()):
                with xp.StepTrace("train", step_num=step):
                    with xp.Trace("forward", batch=4):
                        loss = model(torch.ones(4, 8, device=device)).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=train, name="trainer")
    thread.start()
    try:
        wait_for(lambda: losses or errors)
        yield losses
    finally:
        done.set()
        thread.join()
    assert errors == []


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def is_recording():
    from torch_ext.capture import recording

    with recording._lock:  # held until the recorder is really on
        return recording._current is not None


def address(server):
    return f"127.0.0.1:{server.port}"


def free_ports(count=1):
    """The first of some ports in a row that nothing listens on, and that no other test will be given."""
    while True:
        ports = list(itertools.islice(_PORTS, count))
        assert len(ports) == count, "no port is left"
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            return ports[0]


def stand_in(monkeypatch, answer, port=0):
    """A server whose reply to each request is ``answer(request)``: the fields of a response."""

    class Service(service.Service):
        def monitor(self):
            raise protocol.CallError(protocol.Status.UNIMPLEMENTED, "")

        def profile(self, order):
            return [protocol.encode("ProfileResponse", **answer(order.request))]

    with monkeypatch.context() as patch:
        patch.setattr(listener, "Service", Service)
        return Server(port)


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "TORCH_EXT_EMULATE_MPS"}
    return inherited | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}


def run_script(folder, source, *arguments, **variables):
    (folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, folder / "script.py", *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done
