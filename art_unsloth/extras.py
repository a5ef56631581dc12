"""How to add an optional part, for the way that this copy was installed."""

import shlex
import sys
from pathlib import Path

_CHECKOUT = Path(__file__).parent.parent


def install_command(extra: str) -> str:
    """An installed art-unsloth satisfies its own name, so only the extra's packages are fetched."""
    is_checkout = (_CHECKOUT / "train_agent.py").exists()
    wanted = (
        ["-r", str(_CHECKOUT / "requirements.txt")] if is_checkout else [f"art-unsloth[{extra}]"]
    )
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
