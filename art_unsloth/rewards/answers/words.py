"""Finds the words, label or option that an answer commits to. A mere mention is not enough."""

import functools
import re
import unicodedata
from collections.abc import Callable, Mapping

from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    BULLET,
    HEDGED,
    NEGATION,
    SECOND_THOUGHT,
    NoAnswerError,
    plain,
    sentences,
    without_explanation,
)

# Punctuation is dropped. Other signs are kept, or C++ would be C and "a < b" would be "a > b".
_TOKEN = re.compile(r"(?:(?<!\w)-)?\d++(?:[.:]\d++)*+|[^\W\d]++|[^\w\s.,;:!?'\"“”«»。—-]")
_LINK = re.compile(r" (?:is|are|was|were|(?:would|must) be):? |\b(?:[Ii]t|[Tt]hat)'s |: ")
_LEAD_IN = re.compile(
    r"^(?:called |named |known as |(?:\w+(?:ed|en) )?(?:by|in) )?(?:(?:the|an?) )?"
)
_DETERMINERS = {"the", "a", "an", "it", "its", "this", "that", "they", "he", "she", "my", "i", "so"}
_COMMON = _DETERMINERS | {"of", "in", "s", "answer", "correct", "right", "one"}
_FILLER = re.compile(r"(?:sure|ok|okay|well|hmm|certainly|of course|easy|yes)\b|.*:$", re.I)
_DENIAL = re.compile(
    rf"{NEGATION}|\b(?:no|wrong|incorrect|false|doubt|unlikely|if|whether)\b", re.I
)
_REMARK = re.compile(r"(?:It|Its|He|She|They|Their|This)\b(?:\S* ){4}")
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


def normalised(text: str) -> str:
    """Plain `text` without case, punctuation or an opening "the"."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    text = re.sub(r"(?<=\b[a-z])\.(?=[a-z]\b)", "", text)  # U.S.A.
    return " ".join(_TOKEN.findall(text)).removeprefix("the ") or text


def stated_words(text: str, question: str) -> set[str]:
    """The last sentence's one claim, with and without a lead-in such as "written by"."""
    said = _without_remarks(sentences(BULLET.sub("", text)), question)
    lines = [plain(sentence) for sentence in said[-2:]]
    if not lines:
        raise NoAnswerError("gives no answer")
    if lines[-1].endswith("?"):
        raise NoAnswerError("ends with a question")
    frame, claim = _split(without_explanation(lines[-1]), question)
    if ALTERNATIVE.search(lines[-1].replace(claim, "", 1)):
        raise NoAnswerError(HEDGED)
    if _DENIAL.search(frame):
        raise NoAnswerError("denies or doubts its answer")
    if len(lines) > 1 and _is_another_guess(frame, claim, lines[0], question):
        raise NoAnswerError(HEDGED)
    return {normalised(claim), _LEAD_IN.sub("", normalised(claim))}


def _without_remarks(said: list[str], question: str) -> list[str]:
    """Chat models answer and go on: "The capital of France is Paris. It lies on the Seine"."""
    first, *rest = said or [""]
    doubts = (ALTERNATIVE, _DENIAL, SECOND_THOUGHT)
    if not rest or not all(_REMARK.match(s) and not any(d.search(s) for d in doubts) for s in rest):
        return said
    frame = set(normalised(_split(plain(first), question)[0]).split()) - _COMMON
    return [first] if frame and frame <= set(normalised(question).split()) else said


def _split(sentence: str, question: str) -> tuple[str, str]:
    """Split "Paris is the capital" into its frame, "the capital", and its claim, "Paris"."""
    *before, right = _LINK.split(sentence)
    if not before:
        return "", sentence
    left = " ".join(before)
    if len(before) > 1:
        if "," in left and _LINK.search(sentence.partition(",")[0]):
            raise NoAnswerError(HEDGED)  # "It is London, it is Paris"
        return left, right
    known = _COMMON | set(normalised(question).split())
    left_is_new, right_is_new = (not known.issuperset(normalised(s).split()) for s in (left, right))
    if _opens_with_a_determiner(left):
        claim_leads = right.startswith("the ") and left_is_new and not right_is_new
    elif left_is_new != right_is_new:
        claim_leads = left_is_new
    else:
        claim_leads = right.startswith("the ")
    return (right, left) if claim_leads else (left, right)


def _opens_with_a_determiner(text: str) -> bool:
    return text.casefold().partition(" ")[0].rstrip(",") in _DETERMINERS


def _is_another_guess(frame: str, claim: str, previous: str, question: str) -> bool:
    """True of a list, and of one wording repeated with another claim."""
    earlier_frame, earlier_claim = _split(previous, question)
    if earlier_frame != frame or normalised(earlier_claim) == normalised(claim):
        return False
    return bool(frame) or (len(previous.split()) <= 2 and not _FILLER.match(previous))


@functools.lru_cache(maxsize=1024)
def label_key(label: str, is_cased: bool = False) -> str:
    """A key that is the same for every spelling of a label, such as "late_fee" and "Late fee."."""
    text = re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", plain(label)).strip(" ?.!")
    return text if is_cased else text.casefold()


def stated_label(text: str, labels: tuple[str, ...]) -> str:
    mark = _mention_tagger(tuple((label, str(place)) for place, label in enumerate(labels)))
    return labels[int(_picked(text, mark, "names no label"))]


def stated_truth(text: str) -> str:
    return _picked(
        text, _mention_tagger(tuple(TRUTH.items())), "says neither yes nor no", is_claimed=True
    )


def stated_letter(text: str, options: Mapping[str, str]) -> str:
    """The letter of the option that the reply picks, by that letter or by the option's text."""
    mark_words = _mention_tagger(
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
    """The key in the last sentence that claims one, or else in the last that mentions one."""
    lines = (mark(plain(x).replace("<", " ")) for x in sentences(BULLET.sub("", text)))
    said = (_DENIED.sub("", x) for x in lines if not x.endswith("?") or _MENTION.fullmatch(x[:-1]))
    mentions = [line for line in said if _MENTION.search(line)]
    if not mentions:
        raise NoAnswerError(if_none)
    claims = [each for each in mentions if _CLAIMED.search(each)]
    if _MENTION.fullmatch(mentions[0].rstrip(".")):  # what follows a bare answer are its reasons
        claims = [x for x in claims if x.startswith("<") or SECOND_THOUGHT.search(x)]
    *earlier, line = claims or mentions
    claim = _REASONS.split(without_explanation(line))[0]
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
def _mention_tagger(named: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    """Replaces each name with <key>. Longer names go first, so "not spam" is not "spam"."""
    is_cased = len({name.casefold() for name, _ in named}) < len({name for name, _ in named})
    spaced = functools.partial(label_key, is_cased=is_cased)
    keys = {spaced(name): key for name, key in named if spaced(name)}
    names = (re.escape(x).replace(r"\ ", "[ _-]+") for x in sorted(keys, key=len, reverse=True))
    # A number is not named by -5, 5/2 or 5,000.
    either = "|".join(names) or "(?!)"
    alone = rf"(?<![\w.])(?!(?<=[-/^{{,])\d)({either})(?:\.0+)?(?!\w|[.,]\d|(?<=\d)[/^*\\])"
    pattern = re.compile(alone, 0 if is_cased else re.I)
    return functools.partial(pattern.sub, lambda x: f"<{keys.get(spaced(x[1]), named[0][1])}>")
