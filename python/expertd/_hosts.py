"""What tells one host from another, and the address at which the others reach it."""

import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from expertd.errors import Error

_SIOCGIFADDR = 0x8915


def boot_id() -> str:
    """Equal for all processes under one kernel, in whatever container."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()


def file_identity(path: str) -> tuple[str, int, int]:
    """Equal for all who reach this file, under whatever path."""
    status = os.stat(path)
    return boot_id(), status.st_dev, status.st_ino


def gpus() -> int:
    """How many GPUs this host or container has, whichever of them this process is shown."""
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def peer_host(others_are_remote: bool) -> str:
    """$EXPERTD_PEER_HOST, or the address that gloo takes, which a job has already got right."""
    host = os.environ.get("EXPERTD_PEER_HOST")
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    remedy = "set EXPERTD_PEER_HOST to the address at which the other hosts reach this one"
    source = host or interface or socket.gethostname()
    try:
        found = _of_interface(interface) if interface and not host else _of_name(source)
    except OSError as error:
        raise Error(f"{source} has no address ({error}); {remedy}", "UNAVAILABLE") from None
    if others_are_remote and ipaddress.ip_address(found).is_loopback:
        raise Error(f"{source} has the address {found}; {remedy}", "UNAVAILABLE")
    return f"[{found}]" if ":" in found else found


def _of_name(name: str) -> str:
    return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])


def _of_interface(name: str) -> str:
    with socket.socket() as any_socket:
        reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
    return socket.inet_ntoa(reply[20:24])
