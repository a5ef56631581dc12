"""An OpenAI-compatible server for a run.

The front (protocol.py and app.py) turns chat into token ids and back, with training's own code. It
knows nothing of runs or backends. An engine only continues token ids. server.py joins the two.
This file has the network helpers that the dashboard shares.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from art_unsloth.errors import InputError

KEY_VARIABLE = "ART_UNSLOTH_API_KEY"


def is_loopback(host: str) -> bool:
    """Any name other than localhost counts as remote, since its owner can point it anywhere."""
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
