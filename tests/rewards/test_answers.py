import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from art_unsloth.rewards.answers import maths
from art_unsloth.rewards.answers.comparison import compare
from art_unsloth.rewards.answers.extraction import final_answer


def as_maths(reply, reference, kind="auto"):
    return compare(final_answer(reply), reference, kind, tolerance=1e-6)


def output_of(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("<think>1+2?</think><answer> (1 + 2) * 3 </answer>", "(1 + 2) * 3"),
        (r"So \boxed{\frac{6}{2} + 1}.", r"\frac{6}{2} + 1"),
        ("Answer: 2*3*4.", "2*3*4"),
        ("**Answer:** (8 - 2) * 4 = 24", "(8 - 2) * 4 = 24"),
        ("Answer: (8 - 2) * 4 = 24\nThat uses each number once.", "(8 - 2) * 4 = 24"),
        ("Some working.\n#### 3 * (4 + 4)", "3 * (4 + 4)"),
        ("<answer>1+2</answer> <answer>1 + 2</answer>", "1 + 2"),
        ("The answer is 9.\n<answer>(1+2)*3</answer>", "(1+2)*3"),
    ],
)
def test_the_marked_answer_is_found(reply, text):
    answer = final_answer(reply)
    assert (answer.text, answer.marked, answer.hedged) == (text, True, False)


@pytest.mark.parametrize(
    "reply",
    [
        "<answer>1+2</answer><answer>3+2</answer>",
        "<answer>(1+2)*3</answer><answer>1+2*3</answer>",
        "<answer>1+2 or 3*1</answer>",
        "Answer: 1+2\nAnswer: 2*2",
        "Answer: 1+2 = 3\nAnswer: 2*2 = 4",
    ],
)
def test_hedging_is_reported(reply):
    assert final_answer(reply).hedged


@pytest.mark.parametrize("reply", ["3 * 8", "#### Step 1\nMultiply.", r"\boxed{}", r"\boxed{3"])
def test_a_reply_may_mark_nothing(reply):
    answer = final_answer(reply)
    assert (answer.text, answer.marked, answer.hedged) == (reply, False, False)


@pytest.mark.parametrize(
    ("reply", "reference", "expected"),
    [
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        ("Answer: 2*sqrt(2)", r"\sqrt{8}", 1),
        (r"\boxed{2\sqrt{2} \text{ cm}}", r"\sqrt{8}", 1),
        ("It expands to $x^2 + 2x + 1$.", "(x+1)^2", 1),
        ("x**2 - 1", "(x-1)(x+1)", 1),
        ("y = 1 + 2x", "2x + 1", 1),
        ("π/2", r"\frac{\pi}{2}", 1),
        ("0.5x", r"\frac{x}{2}", 1),
        ("x = 2 or x = 1", "1, 2", 1),
        (r"\boxed{\left[0, \infty\right)}", r"[0,\infty)", 1),
        (r"\boxed{(0, \infty)}", r"[0,\infty)", 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"\boxed{1, 2, 3}", "1, 2", 0),
        (r"\boxed{\sqrt{2}, \sqrt{3}}", r"\sqrt{2}", 0),
        (r"It is not $\sqrt{2}$.", r"\sqrt{2}", 0),
        (r"It is not equal to $\sqrt{2}$.", r"\sqrt{2}", 0),
        (r"\boxed{2}", "2x", 0),
        (r"\boxed{3 xy}", "3 + 0x", 0),
        (r"\boxed{\frac{}", "x + 1", 0),
        (r"\boxed{e^{-50}}", "e^{-40}", 0),
        (r"\boxed{\frac{1}{2006!}}", r"\frac{1}{2004!}", 0),
        (r"\boxed{2^{-2001}}", "2^{-2000}", 0),
        (r"\boxed{4^{-1000}}", "2^{-2000}", 1),
        (r"\boxed{+\infty}", r"\infty", 1),
        (r"\boxed{0.0}", "e^{-40}", 0),
        (r"\boxed{(1, 2^{-71})}", "(1, 2^{-70})", 0),
        (r"\boxed{\frac{1}{e^{40}}}", "e^{-40}", 1),
        (r"\boxed{x^2+4=0}", "x^2+1=0", 0),
        (r"\boxed{2x^2=-2}", "x^2+1=0", 1),
        (r"\boxed{5 - 1i}", "5 - i", 1),
        (r"\boxed{2} and \boxed{5}", "2, 5", 1),
        (r"\boxed{2}, \boxed{3} and \boxed{5}", "2, 5", 0),
    ],
)
def test_maths_equivalence(reply, reference, expected):
    assert as_maths(reply, reference) == expected


def test_only_the_math_kind_works_out_an_expression_for_a_number():
    assert as_maths(r"\boxed{2^{10}}", "1024") == 0
    assert as_maths(r"\boxed{2^{10}}", "1024", "math") == 1


@pytest.mark.parametrize(
    "bomb", ["9^9^9^9", "9^{9^{9^{9}}}", "(10^{9})!", "1e999999999", "9" * 600]
)
def test_an_endless_calculation_is_stopped_off_the_main_thread(bomb, monkeypatch):
    monkeypatch.setattr(maths, "CPU_SECONDS", 0.3)
    with ThreadPoolExecutor(2) as pool:
        scores = pool.map(as_maths, [f"Answer: {bomb}", "1 + x"], [r"\sqrt{2}", "x + 1"])
    assert list(scores) == [0, 1]


def test_a_process_that_dies_is_replaced():
    maths._child().process.kill()
    assert "too long" in as_maths("(10^{9})!", r"\sqrt{2}").reason
    assert as_maths("1 + x", "x + 1") == 1


def test_code_in_a_reply_is_not_run(tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    for reply in (code, rf"\boxed{{\text{{{code}}}}}", rf"\boxed{{\gcd({code}, 1)}}"):
        assert as_maths(reply, "x + 1") == 0
    assert not (tmp_path / "ran").exists()


def test_sympy_cannot_evaluate_text_in_the_worker():
    code = """
import sympy
from art_unsloth.rewards.answers.maths import forbid_evaluation
print(sympy.sympify("len('abc')"))
forbid_evaluation()
print(sympy.Number("1.5") * 2 == 3.0)
try:
    sympy.sympify("len('abc')")
except ValueError:
    print("refused")
"""
    assert output_of(code) == ["3", "True", "refused"]


def test_importing_the_rewards_loads_nothing_heavy():
    code = """
import sys
from art_unsloth.rewards import formatting, rule_based
print(*{"sympy", "torch", "jsonschema", "math_verify"} & set(sys.modules))
"""
    assert output_of(code) == []
