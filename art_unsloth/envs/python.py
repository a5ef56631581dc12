"""The `python` tool."""

from collections.abc import Callable

from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config import Config


def python_tool(config: Config) -> Callable[[str], str]:
    sandbox = Sandbox(config.sandbox)
    seconds = min(config.sandbox.timeout, 0.8 * config.env.tool_timeout)  # so that it ends first

    def python(code: str) -> str:
        """Run a Python script and show what it prints. Nothing is kept between calls."""
        outcome = sandbox.run(code, seconds=seconds, show_errors=True)
        printed = outcome.value.strip()
        if outcome.status == "error":  # the end of a traceback says the most
            raise RuntimeError(printed[-config.env.max_result_length // 2 :] or outcome.error)
        if outcome.status != "ok":
            raise RuntimeError(outcome.error)
        return printed or "It printed nothing. Use print()."

    return python
