"""The OpenAI-compatible API, which `serve` and a run's gateway share.

protocol.py turns a request into token ids, with training's own code. replies.py turns the ids that
come back into text and tool calls. chat_completions.py and responses.py word those as OpenAI's two
APIs do, and app.py has the routes. This file has the network helpers, which the dashboard shares.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from art_unsloth.errors import InputError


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
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        fix = "Choose another --port, or a --host that is an address of this machine."
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.", fix) from error
    # Connections inherit this. Without it, each reply's body would wait 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(host: str, listener: socket.socket) -> str:
    address = f"[{host}]" if ":" in host else host
    return f"http://{address}:{listener.getsockname()[1]}"
