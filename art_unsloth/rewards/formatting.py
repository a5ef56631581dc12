"""The `format` reward: tags, a regular expression or a JSON Schema, with partial credit."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import regex

from art_unsloth.errors import InputError, excerpt
from art_unsloth.thinking import after_thinking, split_thinking
from art_unsloth.types import Rollout, Score

MATCH_SECONDS = 0.5  # for one use of a regular expression on a reply
MAX_JSON_CHARACTERS = 100_000

Check = Callable[[str], Score]


def formatting(
    *, tags: list[str] | None = None, pattern: str | None = None, json_schema: dict | None = None
) -> Callable[[Rollout], Score | None]:
    """Scores the shape of the last reply: 1 if it is exact, and partial credit if it is close.

    Give one of `tags` (by default think and answer), `pattern` and `json_schema`. Thinking that
    opens the reply is left out, unless the option asks for it.
    """
    options = {"tags": tags, "pattern": pattern, "json_schema": json_schema}
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(
            f"format takes one kind of option, but was given {' and '.join(given)}.",
            "Keep one, or list format once for each.",
        )
    if pattern is not None:
        check, wants_thinking = _pattern_check(pattern), "think>" in pattern
    elif json_schema is not None:
        check, wants_thinking = _schema_check(json_schema), False
    else:
        tags = ["think", "answer"] if tags is None else tags
        check, wants_thinking = _tags_check(tags), "think" in tags

    def score(rollout: Rollout) -> Score:
        text = rollout.text.strip()
        if text and not wants_thinking and not (text := split_thinking(text)[1].strip()):
            return Score(0, "nothing follows the thinking")
        try:
            return check(text) if text else Score(0, "the reply is empty")
        except TimeoutError:
            return Score(0, "a regular expression took too long on this reply")

    return score


def _tags_check(tags: list[str]) -> Check:
    are_names = all(re.fullmatch(r"[^\s<>/]+", tag) for tag in tags)
    if not tags or not are_names or len(set(tags)) < len(tags):
        raise InputError(
            f"tags is {excerpt(tags)}, but must be a list of different names.",
            "Give names without angle brackets, such as [think, answer].",
        )
    any_tag = re.compile(f"(</?(?:{'|'.join(map(re.escape, tags))})>)")
    in_order = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]

    def check(text: str) -> Score:
        thinking, rest = split_thinking(text)
        if "</think>" in thinking:  # it may speak of the other tags
            text = re.sub(r"<(?!/?think>)", "", thinking) + rest
        parts = any_tag.split(text)
        marks, between = parts[1::2], parts[::2]
        credits = [_tag_credit(tag, marks, between) for tag in tags]
        if faults := [credit.reason for credit in credits if credit < 1]:
            return Score(0.8 * sum(credits) / len(tags), "; ".join(faults))
        if marks != in_order:
            return Score(0.8, "the tags are out of order")
        if any(outside.strip() for outside in between[::2]):
            return Score(0.8, "there is text outside the tags")
        return Score(1, "every tag is filled, once and in order")

    return check


def _tag_credit(tag: str, marks: list[str], between: list[str]) -> Score:
    """`between[i]` is the text before `marks[i]`."""
    opens = [i for i, mark in enumerate(marks) if mark == f"<{tag}>"]
    closes = [i for i, mark in enumerate(marks) if mark == f"</{tag}>"]
    if not opens and not closes:
        return Score(0, f"<{tag}> is missing")
    if len(opens) > 1 or len(closes) > 1:
        return Score(0, f"<{tag}> is repeated")
    content = between[opens[0] + 1 if opens else closes[0]]
    if not content.replace(".", "").replace("…", "").strip():  # prompts show <tag>...</tag>
        return Score(0, f"<{tag}> is empty")
    if opens and closes and opens < closes:
        return Score(1)
    return Score(0.5, f"<{tag}> is not {'closed' if opens else 'opened'}")


def _pattern_check(pattern: str) -> Check:
    if not pattern:
        raise InputError("pattern is empty.", "Give a regular expression for the whole reply.")
    try:
        compiled = regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        fix = "Correct it. In YAML, single quotes keep backslashes as they are."
        raise InputError(f"{excerpt(pattern)} is not a regular expression: {error}.", fix) from None

    def check(text: str) -> Score:
        if compiled.fullmatch(text, timeout=MATCH_SECONDS):
            return Score(1, "the reply matches the pattern")
        if any(match[0] for match in compiled.finditer(text, timeout=MATCH_SECONDS)):
            return Score(0.5, "only part of the reply matches the pattern")
        if compiled.fullmatch(text, partial=True, timeout=MATCH_SECONDS):
            return Score(0.25, "the reply ends before the pattern does")
        return Score(0, "the reply does not match the pattern")

    return check


def _schema_check(schema: dict) -> Check:
    validator = _timed_validator(schema)
    required = schema.get("required") or list(schema.get("properties", {}))

    def check(text: str) -> Score:
        if len(text) > MAX_JSON_CHARACTERS:
            return Score(0, "the reply is too long to check")
        try:
            value, is_alone = _json_in(text)
            errors = list(validator.iter_errors(value))
        except (ValueError, ArithmeticError, RecursionError):
            return Score(0, "the reply holds no JSON that can be read")
        share, aside = (1.0, "") if is_alone else (0.8, ", with text around it")
        if not errors:
            return Score(share, f"the JSON fits the schema{aside}")
        reason = f"the JSON breaks the schema{aside}: {excerpt(errors[0].message)}"
        if not value or any(error.validator == "type" and not error.path for error in errors):
            return Score(share * 0.1, reason)
        faulty = {error.path[0] for error in errors if error.path}
        if isinstance(value, dict):
            parts = [name in value and name not in faulty for name in required]
        else:
            parts = [i not in faulty for i in range(len(value) if isinstance(value, list) else 0)]
        return Score(share * (0.25 + 0.5 * sum(parts) / max(1, len(parts))), reason)

    return check


def _json_in(text: str) -> tuple[Any, bool]:
    """The reply as JSON, or else the first object or array in it, and whether it stood alone."""
    decoder = json.JSONDecoder(parse_constant=int)  # int refuses NaN and Infinity, as JSON does
    try:
        return decoder.decode(text), True
    except ValueError:
        text = after_thinking(text)
        # Try only the first bracket that opens JSON, so that a piece of broken JSON cannot pass.
        opening = re.search(r'\{\s*+["}]|\[\s*+[-\d"\[\]{tfn]', text)
        if not opening:
            raise
        return decoder.raw_decode(text, opening.start())[0], False


def _timed_validator(schema: dict) -> Any:
    """A validator that fetches nothing, and raises TimeoutError if a pattern takes too long."""
    import jsonschema
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    try:
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        draft.check_schema(schema)
    except (jsonschema.SchemaError, TypeError, AttributeError) as error:
        raise InputError(
            f"json_schema is not a JSON Schema: {getattr(error, 'message', error)}.",
            "Correct it. An example: {type: object, required: [name]}.",
        ) from None
    registry: Any = Registry()  # an empty registry cannot fetch anything
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    keywords = set(_keywords(resource, registry.resolver_with_root(resource)))
    if {"patternProperties", "unevaluatedProperties"} <= keywords:
        raise InputError(
            "json_schema has both patternProperties and unevaluatedProperties, "
            "which cannot be checked within a time limit.",
            "Use additionalProperties instead of unevaluatedProperties.",
        )
    timed = jsonschema.validators.extend(draft, _timed_keywords(draft.VALIDATORS))
    # With $schema, a reference to the root would bring back the stock validator.
    return timed({k: v for k, v in schema.items() if k != "$schema"}, registry=registry)


def _keywords(resource: Any, resolver: Any) -> Iterator[str]:
    """Every keyword in a schema. A reference that leads outside it is an error."""
    from referencing.exceptions import Unresolvable

    contents = resource.contents if isinstance(resource.contents, dict) else {}
    yield from contents
    for key in contents.keys() & {"$ref", "$dynamicRef"}:
        try:
            resolver.lookup(contents[key])
        except Unresolvable:
            raise InputError(
                f"json_schema refers to {excerpt(contents[key])}, which is not part of it.",
                "Nothing is fetched: put that schema under $defs and refer to #/$defs/NAME.",
            ) from None
    for part in resource.subresources():
        yield from _keywords(part, resolver.in_subresource(part))


def _timed_keywords(stock: dict[str, Any]) -> dict[str, Any]:
    """Replace the keywords that run regular expressions, as jsonschema sets no time limit."""
    from jsonschema import ValidationError

    def matches(pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=MATCH_SECONDS))

    def pattern(validator: Any, wanted: str, value: Any, schema: dict) -> Iterator[Any]:
        if isinstance(value, str) and not matches(wanted, value):
            yield ValidationError(f"{excerpt(value, 30)} does not match {wanted}")

    def by_pattern(validator: Any, patterns: dict, value: Any, schema: dict) -> Iterator[Any]:
        for wanted, part in patterns.items() if isinstance(value, dict) else ():
            named = {key: part for key in value if matches(wanted, key)}
            yield from stock["properties"](validator, named, value, schema)

    def additional(validator: Any, allowed: Any, value: Any, schema: dict) -> Iterator[Any]:
        if isinstance(value, dict):
            patterns = schema.get("patternProperties", {})
            named = {key: True for key in value if any(matches(p, key) for p in patterns)}
            known = {"properties": schema.get("properties", {}) | named}
            yield from stock["additionalProperties"](validator, allowed, value, known)

    return {"pattern": pattern, "patternProperties": by_pattern, "additionalProperties": additional}
