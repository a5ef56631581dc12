"""The one tool of the example agents."""

import re


def calculator(expression: str) -> str:
    """Work out an arithmetic expression with + - * / and brackets."""
    if not re.fullmatch(r"[-+*/(). 0-9]{1,200}", expression) or "**" in expression:
        return "Error: only numbers, + - * / and brackets are allowed"
    try:
        return f"{eval(expression):.15g}"  # the pattern above leaves nothing but arithmetic
    except (SyntaxError, TypeError, ArithmeticError) as error:
        return f"Error: {error}"
