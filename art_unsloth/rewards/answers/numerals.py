"""The ways to write a number."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

MAX_LENGTH = 1000  # characters; a longer numeral has no value, and can only match as text
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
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
    (?: \ ?(?P<percent>%|percent\b) | \ (?P<scale>hundred|thousand|million|billion)\b )?
    """,
    re.X,
)
_LATEX_FRACTION = re.compile(
    r"(?P<sign>-?)\\[dt]?frac ?(?:\{(?P<minus>-?)(?P<top>\d++)\}|(?P<digit>\d))(\{\d++\}|\d)"
)
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_UNIT_POWER = re.compile(r"(?<![A-Za-z\\])(m|[a-z]{2,12}) ?(?:\^\{?[23]\}?|[²³])")

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NAMED = {word: value for value, word in enumerate(_SMALL.split())}
_NAMED |= {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
_NAME = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ](?={'|'.join(_SMALL.split()[1:10])}))?"
    rf"({'|'.join(_NAMED)})\b",
    re.I,
)
_BEFORE_A_COUNT = ("is ", "has ", "have ", "only ", "or ", ": ")


@dataclass(frozen=True)
class Numeral:
    value: Fraction | None  # None for 1/0 and for endless digits
    text: str
    start: int
    end: int
    percent: bool
    is_division: bool  # such as 84/2, a whole number that is not worked out


def with_plain_numerals(text: str) -> str:
    """Fractions as 1/2, and no digits that belong to a unit such as cm^2."""
    text = _LATEX_FRACTION.sub(_slashed, text)
    text = _VULGAR_FRACTION.sub(
        lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("⁄", "/"), text
    )
    return " ".join(_UNIT_POWER.sub(r"\1", text).split())


def _slashed(match: re.Match[str]) -> str:
    sign = "-" if bool(match["sign"]) != bool(match["minus"]) else ""
    return f" {sign}{match['top'] or match['digit']}/{match[5].strip('{}')} "


def with_digits(text: str) -> str:
    """The words from zero to ninety-nine as digits."""

    def digits(match: re.Match[str]) -> str:
        start = match.start()
        if match[0].lower() == "one":
            counts = text.endswith(_BEFORE_A_COUNT, 0, start) or len(text.strip(" .*\n")) == 3
            if not counts or text.startswith(" of", match.end()):
                return match[0]  # "no one knows"
        return str(sum(_NAMED.get(word.lower(), 0) for word in match.groups("")))

    return _NAME.sub(digits, text)


def numerals(text: str) -> list[Numeral]:
    found = []
    for match in _NUMERAL.finditer(text):
        value = _value(match)
        divides = value is not None and value.denominator == 1 and int(match["bottom"] or 1) > 1
        found.append(
            Numeral(value, match[0], match.start(), match.end(), bool(match["percent"]), divides)
        )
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
        value *= _SCALES[match["scale"]]
    return -value if match["minus"] else value


def are_close(expected: Numeral, given: Numeral, tolerance: float) -> bool:
    """50% is right for both 50 and 0.5, since references are written both ways."""
    if expected.value is None or given.value is None:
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
    return abs(expected - given) <= allowed
