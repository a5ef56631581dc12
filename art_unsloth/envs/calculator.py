"""The `calculator` tool."""

from art_unsloth.envs.arithmetic import evaluate


def calculator(expression: str) -> str:
    """Work out an arithmetic expression with + - * / and brackets."""
    value = evaluate(expression.replace(",", ""))
    return str(value) if value.denominator == 1 else f"{float(value):.10g}"
