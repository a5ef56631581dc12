"""Numbers and times as a spreadsheet's format codes show them.

Only a code's first section counts, so a negative number has a minus sign and no brackets.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|AM/PM|y+|m+|d+|h+|s+(?:\.0+)?|.', re.I | re.S)
_DIGITS = ("0", "#", "?")
_DECIMAL = re.compile(r"(?P<whole>[0#?,]*)(?:\.(?P<places>[0#?]*))?(?P<power>[Ee][+-]0+)?")
_FRACTION = re.compile(r"(?P<whole>[0#?,]+\\? )?[0#?]+/(?:(?P<fixed>[1-9]\d*)|(?P<most>[0#?]+))")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_SECONDS = {"h": 3600, "m": 60, "s": 1}
# These stand for whatever the computer that shows them is set to.
_SYSTEM_DATES = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F800|x-sysdate)\]")
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DAY_ZERO = datetime(1899, 12, 31)


def number_text(value: float, code: str) -> str:
    """Without a currency or a unit, which would keep it from comparing as a number."""
    # Spreadsheets show 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    tokens = _tokens(code)
    places = [index for index, token in enumerate(tokens) if token.isdecimal() or token in _DIGITS]
    has_conditions = re.search(r"\[[<>=]", code)
    if not places or has_conditions or not number.is_finite():
        return f"{number:f}"
    start = places[0] - (tokens[places[0] - 1 : places[0]] == ["."])
    core, after = "".join(tokens[start : places[-1] + 1]), tokens[places[-1] + 1 :]
    percent = "%" * ("%" in tokens)
    size = abs(number).scaleb(2 * len(percent))
    if fraction := _FRACTION.fullmatch(core):
        text = _fraction(size, fraction)
    elif after[:1] == [","]:  # in thousands or millions, which only its unit would tell
        return f"{number:f}"
    elif (decimal := _DECIMAL.fullmatch(core)) and not re.fullmatch("00+", core):
        text = _decimal(size, decimal) + percent
    elif size == size.to_integral_value() and "." not in tokens:
        text = _code(str(int(size)), tokens)
    else:
        return f"{number:f}"
    return "-" * (number < 0 and bool(re.search("[1-9]", text))) + text


def _decimal(size: Decimal, code: re.Match[str]) -> str:
    whole, places, power = code["whole"], code["places"] or "", ""
    if code["power"]:
        size = Context(len(places) + 1, ROUND_HALF_UP).create_decimal(size)
        exponent = size.adjusted() if size else 0
        size, power = size.scaleb(-exponent), f"E{exponent:+0{len(code['power']) - 1}}"
    size = size.quantize(Decimal(1).scaleb(-len(places)), context=Context(1000, ROUND_HALF_UP))
    units, _, decimals = f"{size:{',' * (',' in whole)}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(places.count("0"), "0")
    return f"{units.zfill(whole.count('0'))}.{decimals}".rstrip(".") + power


def _fraction(size: Decimal, code: re.Match[str]) -> str:
    exact = Fraction(size)
    nearest = exact.limit_denominator(10 ** len(code["most"] or "?") - 1)
    denominator = int(code["fixed"] or nearest.denominator)
    numerator = int(exact * denominator + Fraction(1, 2))
    whole, rest = divmod(numerator, denominator) if code["whole"] else (0, numerator)
    parts = [str(whole)] * bool(whole) + [f"{rest}/{denominator}"] * bool(rest)
    return " ".join(parts) or "0"


def _code(digits: str, tokens: list[str]) -> str:
    """A postcode or a part number, whose digits fill their places from the right."""
    first = next((index for index, token in enumerate(tokens) if token in _DIGITS), -1)
    shown = []
    for index, token in reversed(list(enumerate(tokens))):
        if token in _DIGITS:
            taken, digits = (digits, "") if index == first else (digits[-1:], digits[:-1])
            shown.append(taken or "0" * (token == "0"))
        else:
            shown.append(_literal(token))
    return "".join(reversed(shown)).strip()


def time_text(value: date | time | timedelta, code: str) -> str | None:
    """None if the code does not say how it looks. Months and days are named in English."""
    tokens = [token if token[0] in '"\\' else token.lower() for token in _tokens(code)]
    fields = [i for i, token in enumerate(tokens) if token[0] in "ymdhs" or _ELAPSED.match(token)]
    if not fields or _SYSTEM_DATES.match(code):
        return None
    span = _since_day_zero(value)
    sign = "-" * (isinstance(value, timedelta) and span < timedelta())
    step = timedelta(seconds=10 ** -min(3, max(tokens[index].count("0") for index in fields)))
    span = step * round((-span if sign else span) / step)
    moment, shown = _DAY_ZERO + span, list(map(_literal, tokens))
    letters = ["", *(tokens[index].lstrip("[")[0] for index in fields), ""]
    for before, index, after in zip(letters, fields, letters[2:], strict=False):
        token = tokens[index]
        if _ELAPSED.fullmatch(token):
            shown[index] = str(span // timedelta(seconds=_SECONDS[token[1]])).zfill(len(token) - 2)
        else:
            is_minute = before == "h" or after == "s"  # m is also the month
            shown[index] = _field(moment, token, is_minute, is_twelve_hour="am/pm" in tokens)
    if "am/pm" in tokens:
        shown[tokens.index("am/pm")] = "AM" if moment.hour < 12 else "PM"
    return sign + "".join(shown).strip()


def _since_day_zero(value: date | time | timedelta) -> timedelta:
    if isinstance(value, time):
        value = datetime.combine(_DAY_ZERO, value)
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return value if isinstance(value, timedelta) else value.replace(tzinfo=None) - _DAY_ZERO


def _field(moment: datetime, token: str, is_minute: bool, is_twelve_hour: bool) -> str:
    token, point, places = token.partition(".")
    letter, width = token[0], len(token)
    if letter == "y":
        return f"{moment.year:04}"[-2 if width < 3 else 0 :]
    if width > 2 and letter in "md":
        month, day = _MONTHS.split()[moment.month - 1], _WEEKDAYS.split()[moment.weekday()]
        return (month if letter == "m" else day)[: 3 if width == 3 else None]
    number = {
        "m": moment.minute if is_minute else moment.month,
        "d": moment.day,
        "h": (moment.hour - 1) % 12 + 1 if is_twelve_hour else moment.hour,
        "s": moment.second,
    }[letter]
    return f"{number:0{width}}{point}{f'{moment.microsecond:06}'[: len(places)]}"


def _tokens(code: str) -> list[str]:
    code = code.replace("_)_(", "_);_(")  # openpyxl's copy of Accounting lacks its semicolons
    tokens = [*_TOKEN.findall(code), ";"]
    return tokens[: tokens.index(";")]


def _literal(token: str) -> str:
    """Padding, colours and the language show as nothing."""
    if token[0] in "_*[":
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')
