"""Choosing Gloo's network interface on a node whose host name does not resolve to a routable address.

Gloo binds to the address of the host name, and to loopback if there is none. Debian maps the host name to 127.0.1.1.
Other nodes cannot connect to either, although NCCL, which enumerates the interfaces, works.
"""

import os
import socket
from ipaddress import ip_address, ip_interface

_VIRTUAL_PREFIXES = ("docker", "veth", "virbr", "br-", "cni", "flannel")


def find_gloo_interface() -> str | None:
    """Return the value for GLOO_SOCKET_IFNAME, or None if it is set, the default is routable, or no interface is up.

    The preference is: NCCL_SOCKET_IFNAME's interfaces, then the subnet of MASTER_ADDR, then physical interfaces.
    """
    host_addresses = _resolve_host(socket.gethostname())
    if os.environ.get("GLOO_SOCKET_IFNAME") or (host_addresses and not ip_address(host_addresses[0]).is_loopback):
        return None
    import psutil

    master_addresses = [ip_address(address) for address in _resolve_host(os.environ.get("MASTER_ADDR", "localhost"))]
    active_names = {name for name, statistics in psutil.net_if_stats().items() if statistics.isup}
    preferences = [
        (
            _is_selected_for_nccl(name),
            any(address in interface.network for address in master_addresses),
            not name.startswith(_VIRTUAL_PREFIXES),
            name,
        )
        for name, addresses in sorted(psutil.net_if_addrs().items())
        for address in addresses
        if name in active_names and address.family == socket.AF_INET
        if not (interface := ip_interface(f"{address.address}/{address.netmask or 32}")).is_loopback
    ]
    return max(preferences, key=lambda preference: preference[:-1])[-1] if preferences else None


def _resolve_host(host_name: str) -> list[str]:
    try:
        return [str(record[4][0]) for record in socket.getaddrinfo(host_name, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []


def _is_selected_for_nccl(interface_name: str) -> bool:
    """Return whether the prefixes in NCCL_SOCKET_IFNAME select `interface_name`. ^ negates; = matches exactly."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    patterns = tuple(setting.lstrip("^=").split(","))
    is_listed = interface_name in patterns if "=" in setting[:2] else interface_name.startswith(patterns)
    return is_listed != setting.startswith("^")
