"""The version of the preset format."""

from collections.abc import Mapping
from typing import Any

from art_unsloth.config.schema import FORMAT_VERSION
from art_unsloth.errors import InputError, excerpt


def refuse_newer_format(settings: Mapping[str, Any], origin: str) -> None:
    """Call it before anything else is read, as a newer format may mean other things by its keys."""
    version = settings.get("format_version", FORMAT_VERSION)
    try:
        is_newer = float(version) > FORMAT_VERSION
    except (TypeError, ValueError, OverflowError):
        return  # validation says what is wrong with it
    if is_newer:
        raise InputError(
            f"{origin} has format {excerpt(version)}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade art-unsloth.",
            "format_version",
        )
