"""How to add an optional part, for the way that this copy was installed."""

import shlex
import sys
from importlib import metadata
from pathlib import Path

_CHECKOUT = Path(__file__).parent.parent


def install_command(extra: str) -> str:
    """An installed art-unsloth satisfies its own name, so only the extra's packages are fetched."""
    is_checkout = (_CHECKOUT / "train_agent.py").exists()
    wanted = (
        ["-r", str(_CHECKOUT / "requirements.txt")] if is_checkout else [f"art-unsloth[{extra}]"]
    )
    return pip_install(wanted)


def pip_install(arguments: list[str], has_pip: bool | None = None) -> str:
    """The command that installs into this very environment."""
    python, wanted = shlex.quote(sys.executable), shlex.join(arguments)
    if any(metadata.distributions(name="pip")) if has_pip is None else has_pip:
        return f"{python} -m pip install {wanted}"
    if is_made_by_uv():
        return f"uv pip install --python {python} {wanted}"
    return f"{python} -m ensurepip && {python} -m pip install {wanted}"


def is_made_by_uv() -> bool:
    settings = Path(sys.prefix, "pyvenv.cfg")
    return settings.exists() and "\nuv =" in settings.read_text(encoding="utf-8")
