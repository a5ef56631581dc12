"""Reads numbers however they are written, and finds the one that an answer commits to."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from text_to_num import alpha2digit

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

MAX_LENGTH = 1000  # characters; a longer numeral has no value, and can only match as text
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_CURRENCY = r"[€£¥₹]|USD|EUR|GBP|JPY|CNY|INR|CAD|AUD|CHF"
# Commas part the units, and spaces part the names of one unit.
_UNIT_NAMES = """
    millisecond ms, second sec s, minute min, hour hr h, day, week, month, year yr, am, pm, dozen,
    inch inches in, foot feet ft, yard yd, mile mi mph, ounce oz, pound lb gbp, cup, gallon gal,
    millimeter millimetre mm, centimeter centimetre cm, meter metre m, kilometer kilometre km kph,
    milligram mg, gram g, kilogram kilo kg, ton tonne, milliliter millilitre ml, liter litre l,
    cent, dollar usd cad aud, euro eur, yen jpy, yuan cny, rupee inr, franc chf,
    january jan, february feb, march mar, april apr, may, june jun, july jul, august aug,
    september sep, october oct, november nov, december dec"""
_UNITS = {name: names for names in _UNIT_NAMES.split(",") for name in names.split()}
_NUMERAL = re.compile(
    r"""
    (?: (?P<minus> (?<![\w)}%-])- | (?:^|(?<==\ ))-\  | \b(?:negative|minus)\ ) [€£¥₹]?
      | (?<![A-Za-z\d_]) (?<!\d\.) )
    (?P<digits>
        (?:(?P<whole>\d++)\ )? (?P<top>\d++) \ ?/\ ? (?P<bottom>\d++) (?![.,]\d)
      | (?: [1-9]\d{0,2} (?: (?:,\d{3})+ | (?:,\d\d)+,\d{3} | (?:\ \d{3})+ ) (?!\d) | \d++ )
        (?:\.\d++)?
      | (?<![\w.])\.\d++ )
    (?: (?: [eE] | \ ?(?:[x×*]|\\times|\\cdot)\ ?10\^\{? ) (?P<power>[-+]?\d{1,3}) (?!\d) \}? )?
    (?: \ ?(?P<percent>%|percent\b) | \ (?P<scale>(?ai:hundred|thousand|(?:m|b|tr)illion))\b )?
    (?= (?:(?:st|nd|rd|th)\b)?
        (?P<following> \ ?[(-]? (?:square\ |cubic\ )? (?!in\ \w) [A-Za-z]++ (?:\.m\b)? )? )
    """,
    re.X,
)
_LATEX_FRACTION = re.compile(
    r"(?P<sign>-?)\\[dt]?frac ?(?:\{(?P<minus>-?)(?P<top>\d++)\}|(?P<digit>\d))(\{\d++\}|\d)"
)
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_UNIT_POWER = re.compile(r"(?<![A-Za-z\\])(m|(?<=/)s|[a-z]{2,12}) ?(?:\^\{?[23]\}?|[²³])")

# "No one knows", "one of them" and "at first" hold no number.
_NO_COUNT = re.compile(
    r"(?<!is )(?<!has )(?<!have )(?<!only )(?<!or )(?<!: )\b1\b|\b1 of|\d+[a-z]{2}"
)
_CONTEXT = 40  # characters on either side that can change what a numeral means
_HAS_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_NEGATED = re.compile(rf"(?:{NEGATION}(?: be| equal(?: to)?)?|≠|!=|\\neq?) ?$", re.I)
_LIST_GAP = re.compile(
    r"[ ,;|&/()\[\]\"'€£¥₹]*+(?:(?:and|to|(?:with a )?remainder(?: of)?|[Rr]) [€£¥₹]?)?"
)
_CIRCUMSTANCE = re.compile(
    r"(?: \w+){0,3} (in|for|over|after|during|within|across|among|per|to|with|at|on|from) "
    r"(?:(?:the|all|his|her|their|every|\w+st) ){0,2}"
)
_OPENING_PHRASE = re.compile(r"(?:so,? )?(?:in|on|of|out|after|by|at|if|from|for|with)\b", re.I)
# These words make the number beside them a part of some other value.
_ALTERS_BEFORE = re.compile(
    r"(?:\b(?:than|twice|double|half|root)|^(?:over|under|above|below)"
    r"|(?:[\d%]|\b(?:half|third|quarter|root|square|cube|log|factorial)s?) of) [€£¥₹]?$|-[(\[]+$",
    re.I,
)
_ALTERS_AFTER = re.compile(
    r"(?: \w+)? and (?:an?|one|two|three)[ -](?:half|third|quarter)|k\b"
    r"| ?(?:factorial|bn|lakh|crore|[a-z]*illion|(?:ten|hundred|thousand)ths|is (?:wrong|not))\b",
    re.I,
)
# A number stands alone if only these signs lie between it and the nearest words.
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|mod|plus|minus|times|divided|squared|cubed)\b)"
    r"(?:[A-Za-z']{3,}|[^\W\0-\u052fⁿ₀-₉]+|[À-žА-я]+|(?<!divided )by\b|[aI](?= (?:\d|$))"
    r"|(?i:[aio][fnst]|[dgnst]o|[bhmw]e|or|up|[ap]\.m"
    r"|[acmkp]m|[km]g|ml|ft|lb|oz|hr|mi|yd|sq|ms|kw|hz|rs|[nr]d|st|th)\b)"
)
_SIGNS_BEFORE = re.compile(
    r"(?:.*(?:(?<![<>!])=|[≈→⇒]|[-=]>|\\(?:approx|[Rr]ightarrow|implies|therefore)|[,;:] )"
    r"|\(?[A-Z](?:[.)] | \())?"  # an option's letter
    r"[-—.,:：，\s\"'“(\[€£¥₹#+]*"
)
_SIGNS_AFTER = re.compile(
    r"(?:(?: ?[mgslhkKL]| [A-ZΩμ][a-zΩ]?)(?:/[a-z])?)?"
    r"[-—/.,;:!\s\"'”)\]€£¥₹。，✅✓\U0001f000-\U0001ffff]*"
    r"(?:(?<= )[(=][^a-z]*|(?<=[,;] )[^a-z]*)?"
)
_BOLD = re.compile(r"\*\*([^*=]{1,40})\*\*")
_ASIDE = re.compile(r"(?<=[\w%]) \([^()]*+\)[.!]?$")


@dataclass(frozen=True)
class Numeral:
    value: Fraction | None  # None for 1/0 and for endless digits
    text: str
    start: int
    end: int
    percent: bool
    is_division: bool  # such as 84/2, a whole number that is not worked out
    following: str  # the next word, with any space before it

    @property
    def unit(self) -> str:
        """It is the same for each name of a unit, and empty for any other word."""
        word = re.split("[ (-]", self.following.replace(".", "").casefold())[-1]
        return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"), "")


def with_plain_numerals(text: str) -> str:
    """Write every fraction like 1/2, and remove the digits of units such as cm^2."""
    text = _LATEX_FRACTION.sub(_slashed, text)
    text = _VULGAR_FRACTION.sub(
        lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("⁄", "/"), text
    )
    return " ".join(_UNIT_POWER.sub(r"\1", text).split())


def _slashed(match: re.Match[str]) -> str:
    sign = "-" if bool(match["sign"]) != bool(match["minus"]) else ""
    return f" {sign}{match['top'] or match['digit']}/{match[5].strip('{}')} "


def numerals(text: str) -> list[Numeral]:
    found = []
    for match in _NUMERAL.finditer(text):
        value = _value(match)
        divides = value is not None and value.denominator == 1 and int(match["bottom"] or 1) > 1
        is_percent, following = bool(match["percent"]), match["following"] or ""
        found.append(Numeral(value, match[0], *match.span(), is_percent, divides, following))
    return found


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match["digits"]) > MAX_LENGTH:
        return None
    if match["bottom"] is None:
        value = Fraction(match["digits"].replace(",", "").replace(" ", ""))
    elif int(match["bottom"]):
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        return None
    if match["power"]:
        value *= Fraction(10) ** int(match["power"])
    if match["scale"]:
        value *= 10 ** _SCALES[match["scale"].lower()]
    return -value if match["minus"] else value


def are_close(expected: Numeral, given: Numeral, tolerance: float) -> bool:
    """50% is right for both 50 and 0.5, since references are written both ways."""
    if expected.value is None or given.value is None or _has_other_unit(expected, given):
        return False
    if _within(expected.value, given.value, tolerance):
        return True
    if expected.percent == given.percent:
        return False
    as_expected = given.value * 100 if expected.percent else given.value / 100
    return _within(expected.value, as_expected, tolerance)


def _within(expected: Fraction, given: Fraction, tolerance: float) -> bool:
    if expected == given:
        return True
    # Absolute, so that large numbers cannot be off by one; but 0 must not pass for 6.6e-34.
    allowed = Fraction(str(tolerance))
    if 0 < abs(expected) <= allowed:
        allowed *= abs(expected)
    elif expected and tolerance <= 1e-6:  # it is for rounding, and 0.000003 is not 0.000002 rounded
        allowed = min(allowed, abs(expected) / 1000)
    return abs(expected - given) <= allowed


def lone_number(text: str) -> Numeral | None:
    """The number, if plain `text` is nothing else apart from a currency and a unit."""
    found = numerals(text := with_plain_numerals(text))
    text = re.sub(r" \([A-Za-z][A-Za-z /]*\)$", "", text)  # as in "9 (apples)"
    if len(found) != 1 or found[0].value is None or is_operand(text, found[0].start, found[0].end):
        return None
    before, after = text[: found[0].start], text[found[0].end :]
    has_only_a_unit = re.fullmatch(rf" ?(?:{_CURRENCY}|[a-z/]++(?: [a-z]++){{0,2}})?\.?", after)
    return found[0] if re.fullmatch(rf"(?:\+|{_CURRENCY})? ?", before) and has_only_a_unit else None


def _has_other_unit(expected: Numeral, given: Numeral) -> bool:
    """True of 3 hours and 3 minutes. The letters of 3m or 4abc may be variables, and count."""
    letters = expected.following
    if expected.start <= 1 and letters.isalpha() and (len(letters) == 1 or not expected.unit):
        return (expected.unit or letters) != (given.unit or given.following.strip())
    return bool(expected.unit and given.unit) and expected.unit != given.unit


def with_digits(text: str) -> str:
    """Numbers that are spelled out count only in a text that has no others."""
    if _HAS_DIGIT.search(text):
        return text
    text = alpha2digit(text, "en", threshold=0)
    return text if text.strip(" .*\n") == "1" else _NO_COUNT.sub("", text)


def stated_number(text: str, marked: bool, question: str = "") -> Numeral:
    """The last number of the last sentence that has one, unless another is set apart."""
    text = with_digits(text)
    if not marked or "\n" in text:
        text = BULLET.sub("", text)
    numbered = [sentence for sentence in sentences(text) if _HAS_DIGIT.search(sentence)]
    if not numbered:
        raise NoAnswerError("gives no number")
    sentence = with_plain_numerals(plain(numbered[-1]))
    if sentence.endswith("?"):
        raise NoAnswerError("ends with a question")
    found = [n for n in numerals(sentence) if not _NEGATED.search(_before(sentence, n.start))]
    if not found:
        raise NoAnswerError("gives no number")
    chosen = _choose(sentence, found, marked, _BOLD.findall(numbered[-1]), question)
    if _offers_several(sentence, found, chosen):
        raise NoAnswerError(HEDGED)
    if len(numbered) > 1 and _is_another_guess(sentence, chosen, numbered[-2]):
        raise NoAnswerError(HEDGED)
    if is_operand(sentence, chosen.start, chosen.end) or chosen.is_division:
        raise NoAnswerError("gives an expression where a worked-out number is wanted")
    return chosen


def _before(sentence: str, place: int) -> str:
    return sentence[max(0, place - _CONTEXT) : place]


def is_operand(sentence: str, start: int, end: int) -> bool:
    """Whether it is only a part of an expression, as 7 is of 7*sqrt(3), 7! and (x, 7)."""
    if _ALTERS_BEFORE.search(_before(sentence, start)) or _ALTERS_AFTER.match(sentence, end):
        return True
    *words_before, before = _WORD.split(_before(sentence, start))
    after, *words_after = _WORD.split(sentence[end : end + _CONTEXT])
    is_subtracted = sentence[start] in "-m" and re.search(r"(?:[\d)]|\b[a-z]) $", before)
    is_factorial = after[:1] == "!" and not (words_before or words_after)
    ends_a_tuple = re.search(r"[(\[][^)\]]*,", before)
    stands_alone = _SIGNS_BEFORE.fullmatch(before) and _SIGNS_AFTER.fullmatch(after)
    return bool(is_subtracted or is_factorial or ends_a_tuple or not stands_alone)


def _choose(
    sentence: str, found: list[Numeral], marked: bool, bold: list[str], question: str
) -> Numeral:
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
    if marked and found[0].start <= 1 and not is_operand(sentence, found[0].start, found[0].end):
        return found[0]  # "Answer: $1,250 for the 3 chairs"
    stressed = {n.value for span in bold for n in numerals(with_plain_numerals(plain(span)))}
    if len(stressed) == 1:
        return next((n for n in reversed(found) if n.value in stressed), found[-1])
    # In "72 clips in 2 months" the 2 is a circumstance, unless the question gave only the 72.
    known = {n.value for n in numerals(alpha2digit(question, "en", threshold=0))}
    for left, right in reversed([*pairwise(found)]):
        gap = _CIRCUMSTANCE.fullmatch(sentence, left.end, right.start)
        may_be_a_result = left.value in known or (gap and gap[1] in ("to", "with"))  # "comes to 42"
        if not gap or (may_be_a_result and right.value not in known):
            return right
    return found[0]


def _offers_several(sentence: str, found: list[Numeral], chosen: Numeral) -> bool:
    for left, right in pairwise(found):
        if _are_one_quantity(sentence, left, right):
            continue
        gap = sentence[left.end : right.start]
        # "twice 83, or 2 * 83 = 166" restates; "3 + 4 = 7, or 3 + 5 = 8" hedges.
        restates = gap != " or " and sentence.find("=") > right.end
        if ALTERNATIVE.search(gap) and not (
            restates and is_operand(sentence, right.start, right.end)
        ):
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
    restates = re.search(r"\bor\b|\(", sentence[left.end : right.start])
    return bool(restates and left.unit and right.unit) and left.unit != right.unit


def _are_listed(sentence: str, left: Numeral, right: Numeral, count: int) -> bool:
    gap = sentence[left.end : right.start]
    is_repeated = left.following == right.following and "=" not in sentence
    is_compound = left.unit and right.unit and (left.start == 0 or "," not in gap)
    if is_repeated or (is_compound and left.unit != right.unit):
        gap = gap.removeprefix(left.following)  # "12 apples, 13 apples" or "7 feet 3 inches"
    if gap == ", " and right.following and count <= 3 and _OPENING_PHRASE.match(sentence):
        return False  # "Out of 50, 42 are left."
    if gap.endswith("(") and not sentence.startswith(")", right.end):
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
