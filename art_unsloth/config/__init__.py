"""Typed settings, and the presets that they are read from."""

from art_unsloth.config.loading import load_config
from art_unsloth.config.schema import Config

__all__ = ["Config", "load_config"]
