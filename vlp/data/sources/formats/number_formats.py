"""Show a spreadsheet's value as its number format does: 0.8 in `0%` is 80%.

The codes are those of ECMA-376. Names and separators are the English ones, since a workbook does
not store its reader's language.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(
    r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|AM/PM|A/P|E[+-]|y+|m+|d+|h+|s+|.',
    re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"\[([<>=]+)(-?\d+\.?\d*)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">": operator.gt,
    ">=": operator.ge,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
_GENERAL_WIDTH = 11
# A sheet shows these in the style of its reader's country.
_LOCAL_DATES = ("General", "mm-dd-yy", "m/d/yy h:mm")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def shown(value: float | str | Moment, code: str) -> str:
    """Return a cell's value as the number format `code` shows it."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(value, str):
        tokens = sections[-1] if "@" in sections[-1] else ["@"]
        return "".join(value if token == "@" else _literal(token) for token in tokens)
    if isinstance(value, int | float):
        with localcontext(prec=400):
            return _number(value, sections)
    return plain(value) if code in _LOCAL_DATES else _moment(value, sections[0])


def plain(value: object) -> str:
    """Return a cell's value without any format, and a date as in ISO 8601."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency stands before the code of its country.
        return token[2:-1].partition("-")[0]
    if len(token) == 1:
        return token
    return {'"': token[1:-1], "\\": token[1], "_": " ", "*": "", "[": ""}.get(token[0], token)


def _number(value: float, sections: list[list[str]]) -> str:
    sections = [tokens for tokens in sections[:3] if "@" not in tokens] or [["General"]]
    tokens, has_sign = _section(value, sections)
    # A sheet keeps 15 digits, and rounds a half away from zero.
    size = Decimal(abs(value) if isinstance(value, int) else f"{abs(value):.15g}")
    size *= 100 ** tokens.count("%")
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        text = "".join(_general(size) if t.lower() == "general" else _literal(t) for t in tokens)
    elif "/" in tokens[places[0] :] and "?" in tokens:
        text = _fraction(size, tokens)
    elif marks := [index for index, token in enumerate(tokens) if token.upper() in ("E+", "E-")]:
        text = _scientific(size, tokens, marks[0])
    else:
        text = _decimal(size, tokens)
    return "-" * (has_sign and value < 0 and bool(re.search("[1-9]", text))) + text.strip()


def _section(value: float, sections: list[list[str]]) -> tuple[list[str], bool]:
    """Return the section for a value, and whether a minus must be put before it."""
    conditions = [_CONDITION.search("".join(tokens)) for tokens in sections]
    if any(conditions):
        for tokens, test in zip(sections, conditions, strict=True):
            if not test or _COMPARISONS.get(test[1], operator.eq)(value, float(test[2])):
                return tokens, not (test and "<" in test[1] and float(test[2]) <= 0)
        return ["General"], True
    index = 1 if value < 0 else 2 if value == 0 else 0
    return (sections[index], False) if 0 < index < len(sections) else (sections[0], True)


def _general(size: Decimal) -> str:
    decimals = max(0, _GENERAL_WIDTH - 1 - len(str(int(size))))
    text = f"{_rounded(size, decimals).normalize():f}"
    return f"{float(size):.5E}".replace(".00000", "") if size and text == "0" else text


def _rounded(size: Decimal, decimals: int) -> Decimal:
    return size.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def _decimal(size: Decimal, tokens: list[str]) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    shape = "".join("0" if t in _DIGITS else t if t in (",", ".") else " " for t in tokens)
    # A comma between digits groups them, and one after them divides by a thousand.
    size /= 1000 ** sum(map(len, re.findall("(?<=0),++(?!0)", shape)))
    commas = {at for run in re.finditer("(?<=0),+", shape) for at in range(*run.span())}
    before = [token for at, token in enumerate(tokens[:point]) if at not in commas]
    after = [token for at, token in enumerate(tokens) if at > point and at not in commas]
    whole, _, part = f"{_rounded(size, sum(t in _DIGITS for t in after)):f}".partition(".")
    text = _whole(whole.lstrip("0"), before, bool(re.search("0,+0", shape[:point])))
    digits = list(part.rstrip("0"))
    text += "." * (point < len(tokens))
    for token in after:
        if token not in _DIGITS:
            text += _literal(token)
        elif digits or token == "0":
            text += digits.pop(0) if digits else "0"
    return text


def _whole(digits: str, tokens: list[str], is_grouped: bool = False) -> str:
    """Fill the places from the right. The first place takes all the digits that are left."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    texts = ["" if token in _DIGITS else _literal(token) for token in tokens]
    if not places:
        return "".join(texts) + digits
    zeros = [index for index in places if tokens[index] == "0"]
    digits = digits.zfill(len(places) - places.index(zeros[0]) if zeros else 0)
    if is_grouped:
        texts[places[0]] = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
        return "".join(texts)
    for index in reversed(places[1:]):
        texts[index] = digits[-1:]
        digits = digits[:-1]
    texts[places[0]] = digits
    return "".join(texts)


def _scientific(size: Decimal, tokens: list[str], mark: int) -> str:
    mantissa = tokens[:mark]
    point = mantissa.index(".") if "." in mantissa else mark
    step = max(1, sum(token in _DIGITS for token in mantissa[:point]))
    decimals = sum(token in _DIGITS for token in mantissa[point:])
    power = size.adjusted() // step * step if size else 0
    if _rounded(size.scaleb(-power), decimals) >= 10**step:
        power += step
    sign = "-" if power < 0 else tokens[mark][1].strip("-")
    exponent = _whole(str(abs(power)), tokens[mark + 1 :])
    return f"{_decimal(size.scaleb(-power), mantissa)}{tokens[mark][0]}{sign}{exponent}"


def _fraction(size: Decimal, tokens: list[str]) -> str:
    shape = "".join(token if len(token) == 1 else " " for token in tokens)
    match = re.search(r"([0#?]+ +)?[0#?]+/(?:([1-9]\d*)|([0#?]+))", shape)
    if not match:
        return _general(size)
    exact = Fraction(size)
    if match[2]:
        below = int(match[2])
    else:
        below = (exact % 1).limit_denominator(10 ** len(match[3]) - 1).denominator
    above = int(exact * below + Fraction(1, 2))
    whole, above = divmod(above, below) if match[1] else (0, above)
    text = f"{whole or ''} {above}/{below}".strip() if above else str(whole)
    before, after = tokens[: match.start()], tokens[match.end() :]
    return "".join([*map(_literal, before), text, *map(_literal, after)])


def _moment(value: Moment, tokens: list[str]) -> str:
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        time = start + value
    elif isinstance(value, datetime.time):
        time = datetime.datetime.combine(start, value)
    else:
        time = datetime.datetime.fromisoformat(value.isoformat()).replace(tzinfo=None)
    codes = [token.lower() for token in tokens]
    if "0" not in codes:
        time += datetime.timedelta(seconds=0.5)
    half = "AM" if time.hour < 12 else "PM"
    hour = (time.hour + 11) % 12 + 1 if {"am/pm", "a/p"} & {*codes} else time.hour
    month = _MONTHS.split()[time.month - 1]
    day = _DAYS.split()[time.weekday()]
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    names |= {"am/pm": half, "a/p": half[0], "y": f"{time:%y}", "yy": f"{time:%y}"}
    numbers = {"y": time.year, "m": time.month, "d": time.day, "h": hour, "s": time.second}
    units = {at: c.strip("[")[0] for at, c in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+]?", c)}
    order = list(units)
    fraction = iter(f"{time.microsecond:06d}")
    texts = []
    for at, code in enumerate(codes):
        if code in names:
            texts.append(names[code])
        elif at not in units:
            texts.append(next(fraction, "0") if code == "0" else _literal(tokens[at]))
        elif code.startswith("["):
            seconds = {"h": 3600, "m": 60}.get(units[at], 1)
            texts.append(str(int((time - start).total_seconds() // seconds)).zfill(len(code) - 2))
        else:
            # After hours or before seconds, an m stands for minutes.
            place = order.index(at)
            around = [units[each] for each in order[max(0, place - 1) : place + 2]]
            is_minutes = units[at] == "m" and (around[0] == "h" or around[-1] == "s")
            texts.append(str(time.minute if is_minutes else numbers[units[at]]).zfill(len(code)))
    return "".join(texts)
