"""Loading the Python files that presets name."""

import hashlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from art_unsloth.errors import InputError, describe, suggest

_PACKAGE = Path(__file__).parents[1]


def split_reference(reference: str) -> tuple[str, str] | None:
    """The two halves of `file.py:name`, or None for any other text."""
    file, _, name = reference.rpartition(":")
    return (file, name) if file.endswith(".py") else None


def load_object(file: str | Path, name: str) -> Any:
    module = load_module(Path(file))
    if not hasattr(module, name):
        public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        fix = suggest(name, public) if public else f"Define {name} there."
        raise InputError(f"{file} does not define {name!r}.", fix)
    return getattr(module, name)


def load_module(path: Path) -> ModuleType:
    """Run a file once for each version of its text: an edit is picked up, and state is shared."""
    path = path.resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.",
            "Correct the path. A relative one counts from the file that names it.",
        ) from error
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(
            f"{path} failed as it was loaded: {describe_failure(error)}",
            f"Fix the file; `python {path.name}` shows the whole traceback.",
        ) from error
    return module


def describe_failure(error: BaseException) -> str:
    """An exception and the line of the user's own code that led to it."""
    return describe(error) + users_line(traceback.extract_tb(error.__traceback__))


def users_line(stack: traceback.StackSummary) -> str:
    """The innermost one, such as " (rewards.py, line 7)". It is empty if there is none."""
    own = [frame for frame in stack if is_users_file(Path(frame.filename))]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def is_users_file(file: Path) -> bool:
    """As against one of Python's, of a library's or of this package's."""
    is_library = "site-packages" in file.parts or file.is_relative_to(sys.base_prefix + "/lib")
    return not (is_library or file.is_relative_to(_PACKAGE) or str(file).startswith("<"))
