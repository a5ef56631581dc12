"""The `calculator` tool."""

from decimal import Decimal, localcontext

from art_unsloth.envs.arithmetic import evaluate

_DECIMALS = 8


def calculator(expression: str) -> str:
    """Work out an arithmetic expression with + - * / and brackets."""
    value = evaluate(expression.replace(",", ""))
    if value.denominator == 1:
        return str(value)
    with localcontext(prec=len(str(int(value))) + _DECIMALS):
        return f"{Decimal(value.numerator) / value.denominator:f}"
