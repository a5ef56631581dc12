"""Finds the words, label or option that an answer commits to. A mere mention is not enough."""

import functools
import re
import unicodedata
from collections.abc import Callable, Mapping

from art_unsloth.rewards.answers.maths import looks_like_maths
from art_unsloth.rewards.answers.numbers import are_close, is_operand, lone_number, with_digits
from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    BULLET,
    HEDGED,
    NEGATION,
    OR,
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
# Below, each mention has been replaced by its key in angle brackets, and a list by <key|key>.
_KEY = r"[\"'(]?<([^<>]*)>"
_NOUN = r" (?:issue|problem|question|request|message|category|label|sentiment|tone|stars?)\b"
_JOINT = re.compile(
    rf">(?:{_NOUN})?[ .,/&;|+\"'()]*+(?:(?:and|n?or|to|vs\.?|as well as) (?:an? )?[\"'(]?)?<"
)
_NEXT = "because|since|as|and|or|too|it|there|they"
_CLAIM = rf"{_KEY}(?={_NOUN}| ?(?:[^\w ]|$)| (?:{_NEXT})\b)"
_COUNT = re.compile(rf"<[^>]*> (?!(?:{_NEXT}|stars?|is|to|for|on|out|overall)\b)[a-z]+")
_VERB = r"(?:\b(?:is|was|be|(?:look|seem)s like)|'s) (?:\w+ly )?(?:an? )?"
_DENIED = re.compile(
    rf"(?:{NEGATION}|\b(?:nothing|un(?:related|likely|sure)|hardly|barely|far from|no longer"
    rf"|(?<!no )(?<!a )doubt))(?: (?!(?:so|but|and|because|since|which)\b)[a-z]+){{0,8}}? {_KEY}"
    rf"|\b(?:no|non|than|unlike|instead of|whether)[ -](?:an? )?{_KEY}"
    rf"|{_KEY}(?:{_NOUN})?(?:: no$| (?:is|are|does|would) (?:not|wrong|incorrect))",
    re.I,
)
_CORRECTED = re.compile(r"^not <[^<>]*>, (?=<[^<>]*>\W*$)", re.I)  # "Not shipping, billing."
_MAYBE = rf"(?:{ALTERNATIVE.pattern}),? (?:it is |it's )?(?:an? )?"
_DOUBTED = re.compile(rf"{_MAYBE}[\"'(]?<|<(?=[^<>]*>[\"')]?(?:{_NOUN})?,? {OR})", re.I)
_SUBJECT = r"\b(?:it|this|that|(?:answer|label|category|sentiment|option)[\w ]{0,30}?)|^the review"
_CUE = r"\b(?:so|also|actually|wait|no|mean|thought|as|under|say|pick|choose),? (?:an? )?"
# The ways to name an answer, firmest first. A weaker mention beside a firmer one is only a reason.
_WAYS = (
    rf"^{_KEY}[.)] [^<\n]*+{_KEY}[.)] |^\(?<(?P<letter>[A-Z])\|(?P=letter)>"  # "B. iron"
    rf"|(?:^[^\w<\n]*+(?!<[^>]*> and)|: ?|(?<=> - )|{_CUE}|(?:{_SUBJECT}) ?{_VERB}"
    rf"|(?!(?<=\w )or){_MAYBE}){_CLAIM}|{_KEY}\)? is (?:the )?(?:answer|right|correct|possible)",
    rf"(?:{_VERB}|\bto |= ){_CLAIM}|{_KEY}{_NOUN}|\b(?:about|(?:is|it) an?|it|rating is) {_KEY}",
    rf"{_KEY}[^\w<\n]*+$|\"{_KEY}\"",
    rf"^{_KEY}|{_KEY} \w+[^\w<\n]*+$|^(?!(?:\S+ ){{6}}).*?{_KEY}",
)
_RANKS = [re.compile(way, re.I | re.M) for way in _WAYS]
_CONCLUSION = re.compile(r"(?:so|thus|therefore|hence|overall|final|the (?:correct|best))\b", re.I)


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
    if left.casefold().partition(" ")[0].rstrip(",") in _DETERMINERS:
        claim_leads = right.startswith("the ") and left_is_new and not right_is_new
    elif left_is_new != right_is_new:
        claim_leads = left_is_new
    else:
        claim_leads = right.startswith("the ")
    return (right, left) if claim_leads else (left, right)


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
    scale = sorted(n.value for label in labels if (n := lone_number(label)) and n.value is not None)
    if is_scale := len(scale) == len(labels):  # "4 out of 5" names 4 alone, and "1 to 5" nothing
        text = re.sub(rf"(?: ?/ ?| out of ){scale[-1]}\b", " stars", with_digits(text))
        text = re.sub(rf"\b{scale[0]}(?:-| to ){scale[-1]}\b", "", text)
    return labels[int(_picked(text, mark, "names no label", is_scale))]


def stated_truth(text: str) -> str:
    return _picked(text, _mention_tagger(tuple(TRUTH.items())), "says neither yes nor no", True)


def stated_letter(text: str, options: Mapping[str, str]) -> str:
    """The letter of the option that the reply picks, by that letter or by the option's text."""
    named = tuple((x, key) for key, x in options.items() if not re.fullmatch("[A-Za-z]", x))
    mark_words = _mention_tagger(named)
    exact = {plain(y): key for x, key in named for y in (x, f"{key}. {x}", f"{key}) {x}")}
    text = exact.get(plain(text), text)  # since options may be as alike as 2.0 and 2.00

    def letter(found: re.Match[str]) -> str:
        key = (name := found[1] or found[2]).upper()
        return found[0].replace(name, f"<{key}>") if key in options or not options else found[0]

    return _picked(text, lambda line: _LETTER.sub(letter, mark_words(line)), "picks no option")


def _picked(text: str, mark: Callable[[str], str], if_none: str, is_common: bool = False) -> str:
    """The one key that is named most firmly. A common word, such as "no", must be claimed."""
    is_no_list = text[:1].isdigit() and len(BULLET.findall(text)) == 1  # "5. A fine film"
    lines = [mark(plain(x)) for x in sentences(text if is_no_list else BULLET.sub("", text))]
    lines = [_COUNT.sub("", x) for x in lines] if is_common else lines  # "no flaws", "3 things"
    lines = [_CORRECTED.sub("", x) for x in lines if not x.endswith("?")]
    lines = [_DENIED.sub("", _JOINT.sub("|", x)) for x in lines]
    # A conclusion overrules the weighing before it. A doubt counts as one more guess.
    ends = (i for i, x in enumerate(lines) if _CONCLUSION.match(x) and _RANKS[0].search(x))
    said = _DOUBTED.sub(r"\g<0>?|", "\n".join(lines[max(ends, default=0) :]))
    for rank in _RANKS[: -1 if is_common else None]:
        keys = {key for found in rank.findall(said) for key in "|".join(found).split("|") if key}
        if len(keys) > 1:
            raise NoAnswerError(HEDGED)
        if keys:
            return keys.pop()
        said = "\n".join(map(without_explanation, said.split("\n")))
    raise NoAnswerError(if_none)


def _uniform(text: str) -> str:
    """One spelling for "isn't a bug" and "is not bug", and for 1,000.0 and 1000."""
    text = re.sub(r"(?:n't|(?<!\S)[Nn]ot)\b(?: an?(?= ))?", " not", text.replace("<", "‹"))
    return " ".join(re.sub(r"(?<=\d)(?:\.0+\b(?!\.\d)|,(?=\d{3}\b))", "", text).split())


@functools.lru_cache(maxsize=64)
def _mention_tagger(named: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    """Replaces each name with <key>. Longer names go first, so "not spam" is not "spam"."""
    is_cased = len({name.casefold() for name, _ in named}) < len({name for name, _ in named})
    spaced = functools.partial(label_key, is_cased=is_cased)
    keys = {x: key for name, key in named if (x := spaced(_uniform(plain(name))))}
    numbers = [(number, key) for x, key in keys.items() if (number := lone_number(x))]
    maths = {x for x in keys if lone_number(x) or looks_like_maths(x)}
    questions = {key for name, key in named if name.endswith("?")}
    names = [re.escape(x) + r"\??" * (key in questions) for x, key in keys.items()]
    either = "|".join(sorted(names, key=len, reverse=True)).replace(r"\ ", "[ _-]+") or "(?!)"
    # A name is not a part of C#, -5 or 5,000.
    alone = rf"(?<![\w.])(?!(?<=[-,])\d)(?:{either})(?!\w|[.,]\d|[#+](?!\w))"
    pattern = re.compile(alone, 0 if is_cased else re.I)

    def tag(found: re.Match[str]) -> str:
        is_part = (name := spaced(found[0])) in maths and is_operand(found.string, *found.span())
        return found[0] if is_part else f"<{keys.get(name, named[0][1])}>"

    def mark(line: str) -> str:
        lead, colon, rest = line.rpartition(": ")
        given = lone_number(rest) if numbers else None  # so that 0.5 names 1/2
        same = [key for x, key in numbers if given and are_close(x, given, tolerance=0)]
        return f"{lead}{colon}<{same[0]}>" if len(same) == 1 else pattern.sub(tag, _uniform(line))

    return mark
