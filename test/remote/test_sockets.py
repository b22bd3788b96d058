import contextlib
import os
import socket
import sys

import pytest
from remote.jobs import free_ports, run_script

from torch_ext.remote import sockets


def test_a_fork_at_the_worst_moment_inherits_no_socket(tmp_path):
    """Another thread forks right after each socket is made, and in the middle of each close."""
    source = """
        import os, socket, stat, threading
        from torch_ext.remote.addresses import Address
        from torch_ext.remote.server import Server

        def open_sockets():
            paths = [f"/dev/fd/{name}" for name in os.listdir("/dev/fd")]
            return sum(os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode) for path in paths)

        def fork():
            if not (child := os.fork()):
                os._exit(open_sockets() - at_first)
            inherited.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        def let_another_thread_fork():
            if os.getpid() == parent:
                threads.append(thread := threading.Thread(target=fork))
                thread.start()
                thread.join(0.02)

        def slow_init(sock, *args, init=socket.socket.__init__, **kwargs):
            init(sock, *args, **kwargs)
            let_another_thread_fork()

        def slow_close(sock):
            descriptor = sock.detach()  # Python too forgets the descriptor before it closes it
            if descriptor >= 0:
                let_another_thread_fork()
                os.close(descriptor)

        parent, at_first, inherited, threads = os.getpid(), open_sockets(), [], []
        socket.socket.__init__, socket.socket.close = slow_init, slow_close
        with Server(0) as server:
            channel = Address("127.0.0.1", server.port).open()
            channel.call("Terminate", b"", 60)
            channel.close()
        for thread in threads:
            thread.join()
        print(*inherited)
    """
    # Two listeners, the two ends of a connection, and on Linux the socket that asks for the client's user.
    # Each is made and closed.
    assert run_script(tmp_path, source).stdout.split() == ["0"] * (10 if sys.platform == "linux" else 8)


def test_a_fork_goes_ahead_when_a_socket_is_stuck(tmp_path):
    source = """
        import os, socket, threading
        from torch_ext.remote import sockets

        def stuck(sock):
            inside.set()
            threading.Event().wait()

        inside = threading.Event()
        socket.socket.accept = stuck
        listening = sockets.listen("127.0.0.1", 0)
        client = socket.create_connection(listening.checked().getsockname())
        threading.Thread(target=listening.accept, args=[60], daemon=True).start()
        inside.wait()
        if not (child := os.fork()):
            os._exit(2 if sockets.listen("127.0.0.1", 0) else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "2\n" and "Exception ignored" not in done.stderr


def test_each_address_of_a_name_is_tried(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        refusing, listening = (
            socket.getaddrinfo("127.0.0.1", port, type=socket.SOCK_STREAM)
            for port in (free_ports(), server.getsockname()[1])
        )
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: refusing + listening)
        with contextlib.closing(sockets.connect("trainer", 9012, 60)) as sock:
            assert sock.checked().getpeername() == server.getsockname()
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: refusing)
        with pytest.raises(ConnectionRefusedError):
            sockets.connect("trainer", 9012, 60)


def test_a_job_that_closes_our_sockets_keeps_what_it_opens_in_their_place(tmp_path):
    source = """
        import os, socket, subprocess, sys, threading
        from torch_ext.remote.server import Server

        client = "import socket, sys; address = '127.0.0.1', int(sys.argv[1]); "
        client += "first = socket.create_connection(address); first.recv(1); print(flush=True); input(); "
        client += "first.send(b'PRI'); socket.socket().connect_ex(address)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = Server(0)
        peer = subprocess.Popen([sys.executable, "-c", client, str(server.port)], **pipes)
        peer.stdout.readline()
        wake = os.dup2(peer.stdin.fileno(), 200)
        peer.stdin.close(), peer.stdout.close()
        pairs = [[os.dup2(sock.fileno(), 100 + 2 * n + end) for end, sock in enumerate(socket.socketpair())]
                 for n in range(16)]
        for number, (near, far) in enumerate(pairs, 3):
            os.write(far, b"mine")
            os.dup2(near, number)
        os.write(wake, b"\\n")
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        print(server.is_running)
        server.stop()
        if os.fork():
            os.wait(), os.wait()
            print({os.read(number, 9) for number in range(3, 19)})
        print({os.write(number, b"!") for number in range(3, 19)}, flush=True)
        os._exit(0)
    """
    done = run_script(tmp_path, source, PYTHONUNBUFFERED=1)
    assert done.stdout.splitlines() == ["False", "{1}", "{b'mine'}", "{1}"]
    assert "The job has closed the profiler server's socket" in done.stderr


def test_a_socket_that_another_thread_closes_just_after_its_check_fails_as_a_closed_one(monkeypatch):
    listening, samestat = sockets.listen("127.0.0.1", 0), os.path.samestat

    def check_then_close(*files):
        monkeypatch.undo()
        listening.close()
        return samestat(*files)

    monkeypatch.setattr(os.path, "samestat", check_then_close)
    with pytest.raises(OSError, match="was closed"):
        listening.accept(60)
