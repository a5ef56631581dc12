"""Which words an answer commits to. A mention is not enough: they must be its one claim."""

import re
import unicodedata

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
    """The frame and the claim of "The capital is Paris" or of "Paris is the capital"."""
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
