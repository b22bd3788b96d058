"""Decides who is served. On loopback that is only the job's own user, and root."""

import ipaddress
import os
import socket
import struct
import sys
from typing import NamedTuple

# Linux's sock_diag(7) finds one socket by its two ends. psutil reads them all, and does not give their user.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, sender
_ANSWER = struct.Struct("=xB62xII")  # state, user, inode
_LOOPBACK_INTERFACE, _LISTENING = 1, 10


class _End(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, address: tuple[str, int]) -> "_End":
        host = ipaddress.ip_address(address[0])
        return cls(getattr(host, "ipv4_mapped", None) or host, address[1])


def is_served(connection: socket.socket) -> bool:
    """Raises OSError if the client has gone. One on loopback whose user cannot be told is not served."""
    if connection.family == socket.AF_UNIX:  # it is in a folder that only those two can open
        return True
    ours, theirs = _End.of(connection.getsockname()), _End.of(connection.getpeername())
    if not (ours.host.is_loopback or theirs.host.is_loopback):
        return True
    users = (os.geteuid(), 0)
    if sys.platform == "linux":
        if (user := _user_at(theirs, ours)) is not None:
            return user in users
        # Some sandboxes lack sock_diag, and then our own end is not found either.
        if _user_at(ours, theirs) is not None:
            return False
    connection.getpeername()  # raises after a reset, which spares the search
    return _is_held_by(users, theirs, ours)


def _user_at(end: _End, other: _End) -> int | None:
    """The user of the socket at ``end``. None if there is none, or if the system cannot be asked."""
    family = socket.AF_INET if end.host.version == 4 else socket.AF_INET6
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
    request += struct.pack("!HH16s16s", end.port, other.port, end.host.packed, other.host.packed)
    request += struct.pack("=III", _LOOPBACK_INTERFACE, _ANY, _ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.setblocking(False)  # the answer is there when the request has been sent
            kernel.send(
                _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + request
            )
            answer = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that its process has closed has no inode, and passes for root's. And where no connection
    # matches, the answer is about whatever listens on that port.
    return user if inode and state != _LISTENING else None


def _is_held_by(users: tuple[int, int], end: _End, other: _End) -> bool:
    """The slow way, which macOS needs. Only root can see the sockets of root's processes."""
    import psutil

    for pid in reversed(psutil.pids()):  # a client is usually new
        try:
            process = psutil.Process(pid)
            connections = process.net_connections("tcp") if process.uids().effective in users else []
        except psutil.Error:
            continue
        if any(own.raddr and (_End.of(own.laddr), _End.of(own.raddr)) == (end, other) for own in connections):
            return True
    return False
