"""A JSON Schema validator that fetches nothing, and that no reply can keep busy."""

from collections.abc import Iterator
from typing import Any

import regex

from art_unsloth.errors import InputError, excerpt


def timed_validator(schema: dict, seconds: float) -> Any:
    """It raises TimeoutError if one match of a regular expression takes over `seconds`."""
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
    registry: Any = Registry()  # empty, and with no way to fetch
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    keywords = set(_keywords(resource, registry.resolver_with_root(resource)))
    if {"patternProperties", "unevaluatedProperties"} <= keywords:
        raise InputError(
            "json_schema has both patternProperties and unevaluatedProperties, "
            "which cannot be checked within a time limit.",
            "Use additionalProperties instead of unevaluatedProperties.",
        )
    timed = jsonschema.validators.extend(draft, _timed_keywords(draft.VALIDATORS, seconds))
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


def _timed_keywords(stock: dict[str, Any], seconds: float) -> dict[str, Any]:
    """The keywords that run regular expressions, which jsonschema does with no time limit."""
    from jsonschema import ValidationError

    def matches(pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=seconds))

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
