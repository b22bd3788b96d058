"""Real jobs in processes of their own."""

import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import duckdb
import pytest
from remote.jobs import environment, free_ports, run_script, wait_for
from remote.real_xprof import xspaces

import torch_ext
import torch_ext.debug.profiler as xp
from torch_ext.remote import environment as variable

_RANK = """
    import os, sys, time
    import torch, torch.distributed as dist
    import torch_ext, torch_ext.debug.profiler as xp

    folder = sys.argv[1]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))

    def step(number):
        with xp.StepTrace("train", step_num=number):
            if dist.get_rank() == 2:
                time.sleep(0.08)
            model(torch.ones(4, 32)).sum().backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=1e-4)

    step(0), step(1)
    with torch_ext.profile() as profile:
        for number in range(8):
            step(number)
    profile.save(f"{folder}/profiles/")
    xp.start_trace(f"{folder}/in_process")
    step(0)
    xp.stop_trace()
    dist.barrier()
    open(f"{folder}/ready", "w").close()
    done = torch.zeros(1)
    while not done:
        step(number := number + 1)
        dist.all_reduce(done.fill_(os.path.exists(f"{folder}/done")))
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Four ranks under torchrun, of which rank 2 is slow. They serve only because of the variable."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "rank.py").write_text(textwrap.dedent(_RANK))
    port = free_ports(5)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port + 4}", folder / "rank.py", folder]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = environment(TORCH_EXT_PROFILER_PORT=port, GLOO_SOCKET_IFNAME=loopback)
    with open(folder / "log", "w") as log, subprocess.Popen(command, env=variables, stderr=log) as launcher:
        try:
            wait_for(lambda: (folder / "ready").exists() or launcher.poll() is not None, 240)
            assert launcher.poll() is None, (folder / "log").read_text()
            xp.trace(",".join(f"localhost:{port + rank}" for rank in range(4)), folder / "live", 1000)
            (folder / "done").touch()
            assert launcher.wait(120) == 0, (folder / "log").read_text()
        finally:
            launcher.terminate()
    assert "started no server" not in (folder / "log").read_text()
    return folder


@pytest.mark.parametrize("source", ["profiles", "live"])
def test_the_planted_straggler_is_named(job, source):
    profile = torch_ext.load(job / source)
    (finding,) = [finding for finding in profile.findings() if finding.kind == "straggler"]
    assert finding.message.startswith(f"Rank 2 on {socket.gethostname()} is a straggler")
    totals = profile.totals("rank").to_pydict()
    assert totals["rank"] == [0, 1, 2, 3]
    assert (
        min(totals["waiting_ns"]) == totals["waiting_ns"][2]
        and max(totals["other_ns"]) == totals["other_ns"][2]
    )
    assert re.match(r"Rank +Collectives +Compute +Waiting", profile.table(by="rank"))


def test_the_timeline_is_aligned(job):
    """No rank can finish a collective before the last has joined it."""
    events = torch_ext.load(job / "profiles").events.to_pylist()
    spans = [[e for e in events if e["name"] == "gloo:all_reduce" and e["rank"] == rank] for rank in range(4)]
    assert list(map(len, spans)) == [8] * 4
    for same in zip(*spans, strict=True):
        assert (
            max(e["start_ns"] for e in same)
            <= min(e["start_ns"] + e["duration_ns"] for e in same) + 1_000_000
        )


@pytest.mark.parametrize("source", ["live", "in_process"])
def test_ranks_share_one_run(job, source):
    (run,) = (job / source / "plugins" / "profile").iterdir()
    assert len(xspaces(run)) == 4
    metadata = torch_ext.load(run).metadata
    assert ([each["rank"] for each in metadata["extra"]["ranks"]], metadata["world_size"]) == (
        [0, 1, 2, 3],
        4,
    )


def test_the_documented_duckdb_query(job, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "source" / "ranks.rst").read_text()
    monkeypatch.chdir(job)
    rows = duckdb.sql(re.search(r"code-block:: sql\n\n(.*?;)", page, re.DOTALL)[1]).fetchall()
    assert rows[0][0] == 2
    events = [e for e in torch_ext.load("profiles").events.to_pylist() if e["name"] == "gloo:all_reduce"]
    for rank, calls, milliseconds in rows:
        own = [event["duration_ns"] / 1e6 for event in events if event["rank"] == rank]
        assert (calls, milliseconds) == (len(own), pytest.approx(sum(own)))
    assert len(rows) == 4


def test_workers_survive_captures_beside_grpc_and_take_no_port(tmp_path):
    source = """
        import os, socket, sys, threading, warnings
        warnings.filterwarnings("error", "TORCH_EXT")
        from torch_ext.capture import recording  # which imports torch, half way through itself
        import torch
        import torch_ext, torch_ext.debug.profiler as xp

        port = int(os.environ["TORCH_EXT_PROFILER_PORT"])

        def holds_the_port(descriptor):
            try:
                sock = socket.socket(fileno=descriptor)
            except OSError:
                return False
            name = sock.getsockname()
            sock.detach()
            return name[1:] == (port,)

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                assert not any(holds_the_port(int(name)) for name in os.listdir("/dev/fd"))
                assert not any("torch_ext" in thread.name for thread in threading.enumerate())
                return torch.ones(1)

        def epoch(context, workers):
            loader = torch.utils.data.DataLoader(Data(), num_workers=workers, multiprocessing_context=context)
            assert sum(loader).item() == 2

        if __name__ == "__main__":
            import grpc
            assert any(holds_the_port(int(name)) for name in os.listdir("/dev/fd"))
            channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
            channel.unary_unary("/tensorflow.ProfilerService/Terminate")(b"", timeout=60)
            for _ in range(3):
                handle = xp.trace_detached(f"localhost:{port}", sys.argv[1], 300, interval_s=0)
                while not handle.done():
                    epoch("fork", 2)
                assert "enumerate(DataLoader)" in torch_ext.load(handle.result()).table()
            epoch("spawn", 1)
            assert xp.start_server(port).port == port
    """
    done = run_script(tmp_path, source, tmp_path / "logs", TORCH_EXT_PROFILER_PORT=free_ports())
    assert "started no server" not in done.stderr
    assert len(xspaces(tmp_path)) == 3


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_serves_no_port_even_if_the_job_has_since_set_its_rank(run_python, method):
    source = f"""
        import multiprocessing, os
        from torch_ext.remote import environment

        if __name__ == "__main__":
            os.environ[environment._OWNER] = f"{{os.getpid()}}::9012"
            os.environ.update(TORCH_EXT_PROFILER_PORT="9012", LOCAL_RANK="0")
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(environment._is_helper(), pool.apply(environment._is_helper))
    """
    assert run_python(source).stdout == "False True\n"


def test_exit_does_not_wait_for_a_capture(tmp_path):
    source = """
        import sys, time
        import torch_ext.debug.profiler as xp
        server = xp.start_server(int(sys.argv[1]))
        from torch_ext.capture import recording
        import torch
        print(flush=True)
        while recording._current is None:
            time.sleep(0.01)
        torch.ones(1).cos()
        sys.exit(7)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    port = free_ports()
    command = [sys.executable, tmp_path / "job.py", str(port)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            handle = xp.trace_detached(f"localhost:{port}", tmp_path, 600_000, timeout_s=0)
            assert (job.wait(120), job.stderr.read()) == (7, b"")
        finally:
            job.kill()
    assert "unreachable: the server closed the connection" in str(handle.exception(60))


@pytest.fixture
def served(monkeypatch):
    """Reads the variable as ``import torch`` would in a process with this command line. Gives the port."""

    def served(command, argv0="train.py", **variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        monkeypatch.setattr(sys, "orig_argv", ["python", *command.split()])
        monkeypatch.setattr(sys, "argv", [argv0, *command.split()[2 if command.startswith("-m") else 1 :]])
        monkeypatch.setattr(variable, "_server", None)
        variable.serve()
        if variable._server:
            variable._server.stop()
            return variable._server.port

    return served


def test_which_processes_take_the_port(served):
    port = free_ports(3)
    usual = {"TORCH_EXT_PROFILER_PORT": port}
    child = usual | {"_TORCH_EXT_PROFILER_OWNER": f"1::{port}"}
    assert served("train.py -m torch.distributed.run", **usual) == port
    assert served("train.py", LOCAL_RANK=2, **usual) == port + 2
    assert served("train.py", LOCAL_RANK=1, **child) == port + 1
    assert served("train.py", **child) is None
    assert served("-c spawn_main() --multiprocessing-fork", "-c", LOCAL_RANK=1, **child) is None
    assert served("/bin/torchrun train.py", "/bin/torchrun", **usual) is None
    assert served("-m torch.distributed.launch train.py", "-m", **usual) is None


@pytest.mark.parametrize("value", ["abc", "0", "70000"])
def test_a_bad_variable_only_warns(served, value):
    with pytest.warns(RuntimeWarning, match=f"TORCH_EXT_PROFILER_PORT started no server.*{value}"):
        assert served("train.py", TORCH_EXT_PROFILER_PORT=value) is None
