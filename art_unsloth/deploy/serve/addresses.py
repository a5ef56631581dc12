"""Listening, and telling this machine from others. The dashboard shares it."""

import ipaddress
import socket
from urllib.parse import urlsplit

from art_unsloth.errors import InputError


def is_loopback(host: str) -> bool:
    """Any name but localhost counts as foreign, as its owner can point it anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(host_header: str) -> bool:
    try:
        return "@" not in host_header and is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        fix = "Choose another --port, or a --host that is an address of this machine."
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.", fix) from error


def url_of(host: str, listener: socket.socket) -> str:
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{listener.getsockname()[1]}"
