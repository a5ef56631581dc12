"""Everything that the model is asked."""

import re
from collections.abc import Sequence

from art_unsloth.coding.problems import Statement
from art_unsloth.testtime.triples import Triple, bare

_NUDGES = (
    "",
    "Keep it as short and simple as you can.",
    "Take care of the edge cases.",
    "Use a different method from the most obvious one.",
)


def variation(statement: Statement, number: int) -> str:
    return f"{statement.request}\n\n{_NUDGES[number % len(_NUDGES)]}".strip()


def proposal(statement: Statement) -> str:
    wanted = "Put each, exactly as the program would read it, in a code block of its own."
    if statement.function:
        wanted = f"Write each on its own line as a call, {statement.function}(...), with literals."
    return (
        f"{statement.text.strip()}\n\n"
        f"Do not solve this. Give five new, small and varied test inputs for it. {wanted}"
    )


def deduction(statement: Statement, triple: Triple, thinks: bool) -> str:
    if statement.function:
        question, answer = f"What does `{triple.input}` return?", "the value as a Python literal"
    else:
        question = f"What does it print for this input?\n{_block(triple.input)}"
        answer = "its output"
    return f"{_listing(triple)}\n\n{question}\n\n{_form(answer, thinks)}"


def abduction(statement: Statement, triple: Triple, thinks: bool) -> str:
    if statement.function:
        question = f"Find arguments for which {statement.function} returns `{triple.output}`."
        answer = f"one call, {statement.function}(...), with literal arguments"
    else:
        question = f"Find an input for which it prints this:\n{_block(triple.output)}"
        answer = "the input"
    return f"{_listing(triple)}\n\n{question}\n\n{_form(answer, thinks)}"


def induction(statement: Statement, shown: Sequence[Triple], hint: str, thinks: bool) -> str:
    if statement.function:
        wanted = f"a Python function {statement.function} that fits these examples"
        examples = _block("\n".join(f"{each.input} == {each.output}" for each in shown))
    else:
        wanted = "a Python program that reads standard input and fits these examples"
        examples = "\n".join(
            f"Input:\n{_block(t.input)}\nOutput:\n{_block(t.output)}" for t in shown
        )
    request = f"Write {wanted}. It will be tested on other inputs.\n{examples}"
    return f"{hint.strip()}\n\n{request}\n\n{_form('the code in a code block', thinks)}".strip()


def _listing(triple: Triple) -> str:
    return f"Here is a Python program.\n{_block(bare(triple.program), 'python')}"


def _form(answer: str, thinks: bool) -> str:
    if not thinks:
        return f"Reply with only {answer}."
    return (
        "First work it out between <think> and </think>. "
        f"Then give only {answer} between <answer> and </answer>."
    )


def _block(text: str, language: str = "") -> str:
    """With a fence that the text cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
