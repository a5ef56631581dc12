"""Which number an answer commits to."""

import re
from itertools import pairwise

from art_unsloth.rewards.answers.numerals import (
    Numeral,
    are_close,
    numerals,
    with_digits,
    with_plain_numerals,
)
from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    BULLET,
    HEDGED,
    NEGATION,
    NoAnswerError,
    plain,
    sentences,
    without_explanation,
)

_CONTEXT = 40  # characters on either side that can change what a numeral means
_HAS_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_NEGATED = re.compile(rf"(?:{NEGATION}(?: be| equal(?: to)?)?|≠|!=|\\neq?) ?$", re.I)
_LIST_GAP = re.compile(r"[ ,;|&/()\[\]\"'€£¥₹]*+(?:(?:and|to) [€£¥₹]?)?")
_UNIT = re.compile(r" ?([A-Za-z]+)")
_OPENING_PHRASE = re.compile(r"(?:so,? )?(?:in|on|of|out|after|by|at|if|from|for|with)\b", re.I)
_MEASURE = re.compile(
    r" ?(second|minute|hour|day|week|month|year|cent|dollar|dozen|inch|f[eo]{2}t|yard|mile|ounce"
    r"|pound|cup|gallon|(?:kilo|centi|milli)?(?:met|gram|lit)|[kcm]?[mgl]\b)"
)
_OPERATOR = r"(?:[+*/×÷·^<>≤≥±]|\\(?:times|cdot|div|pm|[lg]eq?))"
_OPERAND_BEFORE = re.compile(
    rf"(?:{_OPERATOR}(?<!->)(?<!=>)(?<!^\+)(?<!= \+)|(?:[\d)}}]|\b[a-z]) ?[-x]|\d:|[√_]|\}}\{{"
    r"|\\(?!approx|[Rr]ightarrow|implies|therefore)[a-z]+|\b(?:sqrt|sin|cos|tan|log|ln|exp)"
    r"|\d (?:plus|times|divided by))[ ({\[€£-]*$"
)
_OPERAND_AFTER = re.compile(
    rf"\)? ?(?:{_OPERATOR}|[-x]) ?(?:[\d(\\{{]|[a-z]\b)|[:.]\d|\(|[²³]| ?(?:[√π]|pi\b|sqrt)"
    r"| ?\\(?:pi|sqrt|[dt]?frac|sin|cos|tan|log|ln)|[a-fi-kn-rt-z]\b| [xyz]\b"
)
_BOLD = re.compile(r"\*\*([^*=]{1,40})\*\*")
_ASIDE = re.compile(r"(?<=[\w%]) \([^()]*+\)[.!]?$")


def lone_number(text: str) -> Numeral | None:
    """The number, if plain `text` is nothing else apart from a currency and a unit."""
    text = with_plain_numerals(text)
    found = numerals(text)
    if len(found) != 1 or found[0].value is None or _is_operand(text, found[0]):
        return None
    before, after = text[: found[0].start], text[found[0].end :]
    has_only_a_unit = re.fullmatch(r" ?(?:[€£¥₹]|[a-z/]++(?: [a-z]++){0,2})?\.?", after)
    return found[0] if before.strip() in ("", *"+€£¥₹") and has_only_a_unit else None


def stated_number(text: str, marked: bool) -> Numeral:
    """The last number of the last sentence that has one, unless another is set apart."""
    if not _HAS_DIGIT.search(text):
        text = with_digits(text)
    if not marked or "\n" in text:
        text = BULLET.sub("", text)
    numbered = [sentence for sentence in sentences(text) if _HAS_DIGIT.search(sentence)]
    if not numbered:
        raise NoAnswerError("gives no number")
    sentence = with_plain_numerals(plain(numbered[-1]))
    if sentence.endswith("?"):
        raise NoAnswerError("ends with a question")
    found = _asserted(sentence)
    if not found:
        raise NoAnswerError("gives no number")
    chosen = _choose(sentence, found, marked, _BOLD.findall(numbered[-1]))
    if _offers_several(sentence, found, chosen):
        raise NoAnswerError(HEDGED)
    if len(numbered) > 1 and _is_another_guess(sentence, chosen, numbered[-2]):
        raise NoAnswerError(HEDGED)
    if _is_operand(sentence, chosen) or chosen.is_division:
        raise NoAnswerError("gives an expression where a worked-out number is wanted")
    return chosen


def _before(sentence: str, numeral: Numeral) -> str:
    return sentence[max(0, numeral.start - _CONTEXT) : numeral.start]


def _asserted(sentence: str) -> list[Numeral]:
    return [n for n in numerals(sentence) if not _NEGATED.search(_before(sentence, n))]


def _is_operand(sentence: str, numeral: Numeral) -> bool:
    before = _before(sentence, numeral)
    is_subtracted = sentence[numeral.start] in "-m" and re.search(r"(?:[\d)]|\b[x-z]) $", before)
    return bool(
        is_subtracted
        or _OPERAND_BEFORE.search(before)
        or _OPERAND_AFTER.match(sentence, numeral.end)
    )


def _choose(sentence: str, found: list[Numeral], marked: bool, bold: list[str]) -> Numeral:
    if len(found) == 1:
        return found[0]
    # "42 (12 + 30)" and "42, because he has 3 boxes" both give 42.
    claim = without_explanation(_ASIDE.sub("", sentence))
    claimed = [n for n in found if n.end <= len(claim)]
    reasons = {n.value for n in found[len(claimed) :]}
    # In "42 because 42 - 30 = 12" the sum is a check; in "... because 12 + 30 = 42" it concludes.
    if not claimed or ("=" in sentence[len(claim) :] and claimed[-1].value not in reasons):
        claim, claimed = sentence, found
    found = claimed
    if "=" in claim:
        results = [n for n in found if n.start > claim.rindex("=")] or found[-1:]
        goes_on = re.search(r", |\b(?:so|and)\b", claim[results[0].end : results[-1].start])
        return results[-1 if goes_on else 0]  # "12 + 30 = 42 apples in 3 boxes" gives 42
    if marked and found[0].start <= 1 and not _is_operand(sentence, found[0]):
        return found[0]  # "Answer: $1,250 for the 3 chairs"
    stressed = {n.value for span in bold for n in numerals(with_plain_numerals(plain(span)))}
    if len(stressed) == 1:
        return next((n for n in reversed(found) if n.value in stressed), found[-1])
    return found[-1]


def _offers_several(sentence: str, found: list[Numeral], chosen: Numeral) -> bool:
    for left, right in pairwise(found):
        if _are_one_quantity(sentence, left, right):
            continue
        gap = sentence[left.end : right.start]
        # "twice 83, or 2 * 83 = 166" restates; "3 + 4 = 7, or 3 + 5 = 8" hedges.
        restates = gap != " or " and sentence.find("=") > right.end and _is_operand(sentence, right)
        if ALTERNATIVE.search(gap) and not restates:
            return True
        if chosen in (left, right) and _are_listed(sentence, left, right, len(found)):
            return True
    return False


def _are_one_quantity(sentence: str, left: Numeral, right: Numeral) -> bool:
    """True of "1/2 or 0.5", "0.5 or 50%" and "120 minutes, or 2 hours"."""
    if left.value == right.value:
        return True
    if left.percent != right.percent:
        return are_close(left, right, tolerance=0)
    first, second = (_MEASURE.match(sentence, n.end) for n in (left, right))
    return bool(first and second and first[1] != second[1])


def _are_listed(sentence: str, left: Numeral, right: Numeral, count: int) -> bool:
    gap = sentence[left.end : right.start]
    first, second = (_UNIT.match(sentence, n.end) for n in (left, right))
    if first and second and first[1] == second[1] and "=" not in sentence:
        gap = gap.removeprefix(first[0])  # "12 apples, 13 apples"
    if gap == ", " and second and count <= 3 and _OPENING_PHRASE.match(sentence):
        return False  # "Out of 50, 42 are left."
    if gap.endswith("(") and _is_operand(sentence, right):
        return False  # "42 (12 + 30)"
    return bool(_LIST_GAP.fullmatch(gap))


def _is_another_guess(sentence: str, chosen: Numeral, previous: str) -> bool:
    """True of "It is 12. Or 13.", and of one wording repeated with another number."""
    previous = with_plain_numerals(plain(previous))
    earlier = numerals(previous)
    if not earlier or earlier[-1].value == chosen.value:
        return False
    if ALTERNATIVE.search(sentence, 0, chosen.start) and len(numerals(sentence)) == 1:
        return True
    return _frame(previous, earlier[-1]) == _frame(sentence, chosen)


def _frame(sentence: str, numeral: Numeral) -> str:
    return (sentence[: numeral.start] + sentence[numeral.end :]).strip(" .,;!?").casefold()
