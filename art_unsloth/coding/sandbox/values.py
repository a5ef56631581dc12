"""Python values as JSON, so that nothing from the sandbox is ever unpickled or evaluated.

Only built-in types come back, so no object of the program's can claim to equal anything. The
server imports this file too, so it imports nothing of ours.
"""

import json
from dataclasses import dataclass
from typing import Any

# Larger ones go as hexadecimal: decimals take quadratic time, and Python refuses long ones.
_LARGEST_PLAIN_INTEGER = 2**63
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for an object of any other type, and equals nothing else."""

    type_name: str


def encode(value: Any) -> bytes:
    """The result is always a single line."""
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(line: bytes) -> Any:
    """Raises ValueError for anything that `encode` would not have written."""
    try:
        return json.loads(line, object_hook=_untagged)
    except (TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a value: {error}") from error


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if abs(value) < _LARGEST_PLAIN_INTEGER else {"int": hex(value)}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [_tagged(item) for item in value]}
    return {"opaque": type(value).__name__}


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    match tag:
        case "int":
            return int(content, 16)
        case "dict":
            return dict(content)
        case "bytes":
            return bytes.fromhex(content)
        case "complex":
            return complex(*content)
        case "opaque":
            return Opaque(str(content))
    raise ValueError(f"{tag[:20]!r} is not a kind of value")
