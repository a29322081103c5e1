"""Passes ``iface`` on to the libraries that move data."""

import os
import socket
from pathlib import Path

from mpicoll.errors import LaunchError


def use_interface(iface: str) -> None:
    """Sets each library's variable for the interface, unless the user has made that choice."""
    known = [name for _, name in socket.if_nameindex()]
    if iface not in known:
        raise LaunchError(
            f"init: {socket.gethostname()} has no network interface {iface!r}. "
            f"Set iface (MPICOLL_IFACE) to one of {', '.join(known)}."
        )
    # NCCL takes a name as a prefix unless "=" precedes it.
    is_prefix = any(name != iface and name.startswith(iface) for name in known)
    chosen = {
        "UCX_NET_DEVICES": ",".join([*_rdma_ports(iface), iface]),
        "FI_TCP_IFACE": iface,
        "FI_SOCKETS_IFACE": iface,
        "FI_VERBS_IFACE": iface,
        "NCCL_SOCKET_IFNAME": f"={iface}" if is_prefix else iface,
    }
    # Each of these is an error beside the variable that rivals it.
    if "OMPI_MCA_btl_tcp_if_exclude" not in os.environ:
        chosen["OMPI_MCA_btl_tcp_if_include"] = iface
    if "MPIR_CVAR_CH3_INTERFACE_HOSTNAME" not in os.environ:
        chosen["MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE"] = iface
    for variable, value in chosen.items():
        os.environ.setdefault(variable, value)


def _rdma_ports(iface: str) -> list[str]:
    """UCX's names for the adapter behind an interface; given only ``ib0``, it would use TCP."""
    folder = Path("/sys/class/net", iface)
    try:
        port = int((folder / "dev_port").read_text()) + 1
        return [f"{device.name}:{port}" for device in (folder / "device/infiniband").iterdir()]
    except (OSError, ValueError):
        return []
