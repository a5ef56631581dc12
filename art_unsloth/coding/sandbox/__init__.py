"""Running model-written Python. docs/sandbox.md says what this does not protect against."""

from art_unsloth.coding.sandbox.running import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
