"""Which of a known set an answer picks: a label, a lettered option, or yes or no."""

import functools
import re
from collections.abc import Callable, Mapping

from art_unsloth.rewards.answers import prose
from art_unsloth.rewards.answers.prose import ALTERNATIVE, HEDGED, NEGATION, NoAnswerError, plain

TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}

# "A" and "I" before most words are English and not options.
_LETTER = re.compile(
    r"(?<![\w'<-])(?![AI] (?!(?:is|or|and|because|since)\b)[a-z])\(?([A-Z])\)?(?![\w'-])"
    r"|(?:\(|^)([a-z])(?:\)|\.?$)"
)
# Below, each mention has been replaced by its key in angle brackets.
_MENTION = re.compile(r"<([^<>]*)>")
_DENIED = re.compile(
    rf"(?:{NEGATION}(?: (?!(?:so|but|and)\b)[a-z]+){{0,8}}?"
    r"|\b(?:no|non|than|unlike|instead of))[ -]<[^>]*>"
    r"|<[^>]*> (?:is|are)(?: not|n't| wrong| incorrect)",
    re.I,
)
# It is named as the answer, and does not only occur as a word in the reasons.
_CLAIMED = re.compile(
    r"(?:^|[:\"'] ?|(?:\b(?:is|be|as|about|under|to|say)|'s) (?:an? |the )?)<([^>]*)>"
    r"(?= ?(?:[^\w ]|$|(?:issue|problem|question|request|category|label|because|it|there|they)\b))"
)
_REASONS = re.compile(r"(?<=>)(?:[:.]| -|—| \() ?(?=[A-Za-z])")


def stated_label(text: str, labels: tuple[str, ...]) -> str:
    mark = _marker(tuple((label, str(place)) for place, label in enumerate(labels)))
    return labels[int(_picked(text, mark, "names no label"))]


def stated_truth(text: str) -> str:
    return _picked(text, _marker(tuple(TRUTH.items())), "says neither yes nor no", is_claimed=True)


def stated_letter(text: str, options: Mapping[str, str]) -> str:
    """An option's own words name it too."""
    mark_words = _marker(
        tuple((x, key) for key, x in options.items() if not re.fullmatch("[A-Za-z]", x))
    )

    def letter(found: re.Match[str]) -> str:
        key = (found[1] or found[2]).upper()
        return f"<{key}>" if key in options or not options else found[0]

    def mark(line: str) -> str:
        if re.match(r"\(?[A-Z][.):] \w\w", line) and not ALTERNATIVE.search(line):
            line = " ".join(re.findall(r"(?:^| )\(?([A-Z])[.):] ", line))  # "B) Vitamin C" picks B
        return _LETTER.sub(letter, mark_words(line))

    return _picked(text, mark, "picks no option")


def _picked(text: str, mark: Callable[[str], str], if_none: str, is_claimed: bool = False) -> str:
    """From the last sentence that claims one or, if none does, the last that mentions one."""
    lines = (mark(plain(x).replace("<", " ")) for x in prose.sentences(prose.BULLET.sub("", text)))
    said = (_DENIED.sub("", x) for x in lines if not x.endswith("?") or _MENTION.fullmatch(x[:-1]))
    mentions = [line for line in said if _MENTION.search(line)]
    if not mentions:
        raise NoAnswerError(if_none)
    claims = [each for each in mentions if _CLAIMED.search(each)]
    if _MENTION.fullmatch(mentions[0].rstrip(".")):  # what follows a bare answer are its reasons
        claims = [x for x in claims if x.startswith("<") or prose.SECOND_THOUGHT.search(x)]
    *earlier, line = claims or mentions
    claim = _REASONS.split(prose.without_explanation(line))[0]
    is_list = re.search(r">\W*(?:and )?<", claim)
    found = None if is_list else _CLAIMED.findall(claim)
    keys = {*(found or _MENTION.findall(claim) or _MENTION.findall(line))}
    later = mentions[mentions.index(line) :]
    # A list, or one wording with another key, is several guesses.
    rivals = [x for x in earlier[-1:] if {*_MENTION.findall(x)} != keys]
    repeats = any(_MENTION.split(x)[0] == _MENTION.split(line)[0] for x in rivals)
    doubted = [line if {*_MENTION.findall(line)} != keys else claim, *later[1:]]
    if len(keys) > 1 or repeats or any(map(ALTERNATIVE.search, doubted)):
        raise NoAnswerError(HEDGED)
    is_in_passing = len(line.split()) > 6 and not re.search(r">(?: \w+)?\W*$|^<", claim)
    if not claims and (is_claimed or is_in_passing):
        raise NoAnswerError(if_none)
    return keys.pop()


@functools.lru_cache(maxsize=64)
def _marker(named: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    """The longest name comes first, so that "not spam" is not taken for "spam"."""

    is_cased = len({name.casefold() for name, _ in named}) < len({name for name, _ in named})

    def spaced(name: str) -> str:
        name = re.sub(r"(?<=\w)[ _-]+", " ", plain(name)).strip(" ?.!")
        return name if is_cased else name.casefold()

    keys = {spaced(name): key for name, key in named if spaced(name)}
    names = (re.escape(x).replace(r"\ ", "[ _-]+") for x in sorted(keys, key=len, reverse=True))
    # A number is not named by -5, 5/2 or 5,000.
    either = "|".join(names) or "(?!)"
    alone = rf"(?<![\w.])(?!(?<=[-/^{{,])\d)({either})(?:\.0+)?(?!\w|[.,]\d|(?<=\d)[/^*\\])"
    pattern = re.compile(alone, 0 if is_cased else re.I)
    return functools.partial(pattern.sub, lambda x: f"<{keys.get(spaced(x[1]), named[0][1])}>")
