import contextlib
import http.server
import logging
import os
import subprocess
import sys
import threading
import time

import fsspec
import pytest
from remote.jobs import address, environment, free_ports, run_script, stand_in, wait_for

import torch_ext.debug.profiler as xp
from torch_ext.remote import attempt, protocol
from torch_ext.remote.protocol import CallError, Status


def reply(data=b"data"):
    return {"tool_data": [{"name": b"xplane.pb", "data": data}, {"name": b"parquet", "data": b"saved"}]}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuse(status):
    def answer(request):
        raise CallError(status, "not\x1b[2J now")

    return answer


@pytest.fixture
def serve(monkeypatch):
    """Starts a stand-in, and gives its address and the requests that it gets."""
    with contextlib.ExitStack() as stack:

        def serve(answer=lambda request: reply(), port=0):
            requests = []
            server = stand_in(monkeypatch, lambda request: requests.append(request) or answer(request), port)
            return address(stack.enter_context(server)), requests

        yield serve


def test_every_host_gets_the_same_request(serve, tmp_path):
    (one, first), (other, second) = serve(), serve()
    asked = time.time_ns()
    run = xp.trace(f"{one}, grpc://{other},{one}", tmp_path, 70, 1, 3, 0, 5000)
    assert first == second and len(first) == 1
    assert (first[0].duration_ms, first[0].host_level, first[0].device_level) == (70, 3, 0)
    assert asked + 4.999e9 <= first[0].start_unix_ns <= time.time_ns() + 5.1e9
    assert os.path.dirname(run) == str(tmp_path / "plugins" / "profile")
    names = [each.replace(":", "_") for each in (one, other)]
    assert set(os.listdir(run)) == {name + suffix for name in names for suffix in (".xplane.pb", ".parquet")}


def test_each_host_has_its_own_error_and_loses_no_others_data(serve, tmp_path):
    good, captures = serve()
    busy, _ = serve(refuse(Status.ALREADY_EXISTS))
    idle, _ = serve(lambda request: {"empty_trace": True})
    broken, tries = serve(refuse(Status.INTERNAL))
    blank, _ = serve(lambda request: {})
    dead = f"127.0.0.1:{free_ports()}"
    with pytest.raises(RuntimeError) as caught:
        xp.trace(",".join([good, busy, idle, broken, blank, dead]), tmp_path, timeout_s=0.5, interval_s=0.1)
    error = caught.value
    assert error.failures == {
        busy: "busy",
        idle: "idle",
        broken: "failed",
        blank: "failed",
        dead: "unreachable",
    }
    assert f"{dead} unreachable: Connection refused" in str(error) and error.folder in str(error)
    assert f"{busy} busy: not\\x1b[2J now" in str(error)
    assert sorted(files(tmp_path).values()) == [b"data", b"saved"]
    assert len(captures) == len(tries) == 1


def test_a_late_host_is_waited_for_and_then_all_start_together(serve, tmp_path):
    port = free_ports()
    early, first = serve(lambda request: reply(b"%d" % request.start_unix_ns))
    handle = xp.trace_detached(f"{early},127.0.0.1:{port}", tmp_path, interval_s=0.05)
    wait_for(lambda: files(tmp_path))
    assert not handle.done()
    _, second = serve(lambda request: reply(b"%d" % request.start_unix_ns), port)
    assert len(os.listdir(handle.result(60))) == 4
    assert len(first) == 2 and first[-1] == second[-1]
    assert set(files(tmp_path).values()) == {b"%d" % first[-1].start_unix_ns, b"saved"}


def test_an_idle_host_gets_its_attempts_with_no_pause(serve, tmp_path):
    host, requests = serve(lambda request: reply() if len(requests) == 7 else {"empty_trace": True})
    with pytest.raises(RuntimeError, match="idle"):
        xp.trace(host, tmp_path, num_tracing_attempts=4, timeout_s=0)
    assert len(requests) == 4
    assert os.listdir(xp.trace(host, tmp_path, interval_s=1000))


def test_a_host_that_never_answers(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "FINISH_S", 0.3)
    release = threading.Event()
    frozen, _ = serve(lambda request: release.wait(60) and {})
    with pytest.raises(RuntimeError, match="unreachable: no answer"):
        xp.trace(frozen, tmp_path, 1, timeout_s=0)
    release.set()


def test_a_web_server_is_not_retried(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            self.rfile.read()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        with pytest.raises(RuntimeError, match="failed: this is not a profiler server"):
            xp.trace(f"127.0.0.1:{web.server_port}", tmp_path)


def test_names_in_a_reply_choose_no_path(serve, tmp_path):
    names = [
        b"../../../../out",
        str(tmp_path / "absolute").encode(),
        b"xplane.pb/../../x",
        b"\0",
        b"xplane.pb",
    ]
    host, _ = serve(lambda request: {"tool_data": [{"name": name, "data": name} for name in names]})
    xp.trace(host, tmp_path / "a" / "b" / "logs")
    assert (
        files(tmp_path)
        == files(tmp_path / "a/b/logs")
        == {host.replace(":", "_") + ".xplane.pb": b"xplane.pb"}
    )


def test_a_large_reply_reaches_a_url(serve, tmp_path):
    data = os.urandom(1000) * 40_000
    host, _ = serve(lambda request: reply(data))
    run = xp.trace(host, f"memory://{tmp_path.name}")
    memory = fsspec.filesystem("memory")
    is_whole = memory.cat(f"{run}/{host.replace(':', '_')}.xplane.pb") == data
    memory.rm(run, recursive=True)
    assert is_whole


def test_a_reply_over_the_limit(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_REPLY_BYTES", 1000)
    with pytest.raises(RuntimeError, match="over the limit of 1,000 bytes"):
        xp.trace(serve(lambda request: reply(bytes(2000)))[0], tmp_path)


def test_a_detached_error_is_in_the_handle_and_the_log(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        handle = xp.trace_detached(service_addr=f"127.0.0.1:{free_ports()}", logdir=tmp_path, timeout_s=0)
        with pytest.raises(RuntimeError, match="unreachable"):
            handle.result(60)
    assert "unreachable" in caplog.text


@pytest.mark.parametrize("function", [xp.trace, xp.trace_detached])
@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        *(
            ({"service_addr": bad}, ValueError, "not an address")
            for bad in ("", "localhost", "localhost:70000", "a/b:1")
        ),
        ({"service_addr": ["localhost:1"]}, TypeError, "comma-separated"),
        ({"duration_ms": 0}, ValueError, "duration_ms must be from 1 to 600,000"),
        ({"duration_ms": "5"}, TypeError, "duration_ms must be a number"),
        ({"delay_ms": 10**7}, ValueError, "delay_ms"),
        ({"host_tracer_level": 4}, ValueError, "host_tracer_level must be from 1 to 3"),
        ({"device_tracer_level": 0.5}, ValueError, "whole number"),
        ({"num_tracing_attempts": 0}, ValueError, "at least 1"),
        ({"timeout_s": float("nan")}, ValueError, "timeout_s"),
        ({"logdir": "nosuch://x"}, ValueError, "nosuch"),
        ({"logdir": __file__}, OSError, "test_client"),
    ],
)
def test_a_wrong_argument_fails_before_any_capture(serve, tmp_path, function, arguments, error, cause):
    host, requests = serve()
    with pytest.raises(error, match=cause):
        function(**{"service_addr": host, "logdir": tmp_path} | arguments)
    assert requests == []


def test_the_capture_command_takes_no_port(serve, tmp_path):
    host, _ = serve()
    command = [sys.executable, "-m", "torch_ext", "capture", host, tmp_path]
    variables = environment(TORCH_EXT_PROFILER_PORT=host.partition(":")[2])
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert "started no server" not in done.stderr
    assert len(files(tmp_path)) == 2


def test_the_client_needs_no_torch_and_loads_lazily(serve, tmp_path):
    source = """
        import sys
        sys.modules["torch"] = None
        import torch_ext.debug.profiler as xp
        with xp.StepTrace("train", step_num=1), xp.Trace("inner"):
            assert not {"h2", "fsspec", "google.protobuf", "pyarrow"} & set(sys.modules)
        xp.trace(sys.argv[1], sys.argv[2])
        xp.trace_detached(sys.argv[3], sys.argv[2], timeout_s=1000)  # must not hold up the exit
    """
    run_script(tmp_path, source, serve()[0], tmp_path / "logs", f"127.0.0.1:{free_ports()}")
    assert len(files(tmp_path / "logs")) == 2
