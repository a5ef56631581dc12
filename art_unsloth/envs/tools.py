"""Plain Python functions as tools: their schemas, their arguments and their results."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from art_unsloth.errors import InputError, describe, excerpt
from art_unsloth.types import ToolSchema

_ARGUMENTS = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class WrongArgumentsError(Exception):
    pass


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    schema: ToolSchema
    _model: type[pydantic.BaseModel]

    @classmethod
    def of(cls, function: Any) -> "Tool":
        if not callable(function) or inspect.isclass(function):
            raise InputError(
                f"{excerpt(function)} is not a function.", "Name a function as a tool."
            )
        # Every episode has its own bound methods, and all share one description.
        is_bound = inspect.ismethod(function)
        return cls(function, *_describe(function.__func__ if is_bound else function, is_bound))

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to run, with the arguments converted to the hinted types."""
        try:
            checked = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise WrongArgumentsError("; ".join(faults)) from error
        except Exception as error:  # from a validator of the user's
            raise WrongArgumentsError(describe(error)) from error
        fields = self._model.model_fields
        # A plain default is left to the function, as it may be an object that must not be copied.
        defaults = inspect.signature(self.function).parameters
        values = {
            name: getattr(checked, key)
            for key, field in fields.items()
            for name in [str(field.alias)]
            if key in checked.model_fields_set or isinstance(defaults[name].default, FieldInfo)
        }
        return functools.partial(self.function, **values)


def by_name(functions: Iterable[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(Tool.of, functions):
        if tools.setdefault(tool.name, tool).function != tool.function:
            raise InputError(f"Two tools are called {tool.name!r}.", "Rename one of them.")
    return tools


def as_result(value: Any, limit: int) -> str:
    """What the model is shown: text as it is, and anything else as JSON."""
    try:
        plain = to_jsonable_python(
            value, fallback=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
        )
        text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    except (TypeError, ValueError):
        text = str(value)
    return (
        text if len(text) <= limit else f"{text[:limit]} [cut: {len(text) - limit} more characters]"
    )


@functools.lru_cache(maxsize=1024)
def _describe(function: Any, is_bound: bool) -> tuple[ToolSchema, type[pydantic.BaseModel]]:
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
    notes = {entry.arg_name: entry.description for entry in docstring.params}
    fixed = getattr(function, "keywords", {})
    try:
        if not name.isidentifier():
            raise TypeError("it has no name")
        fields: dict[str, Any] = {}
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        for index, each in enumerate(parameters[is_bound:]):
            if each.kind is each.POSITIONAL_ONLY:
                raise TypeError(f"{each.name} cannot be passed by name")
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name not in fixed:
                fields[f"field_{index}"] = _field(each, notes.get(each.name))
        model = pydantic.create_model(name, __config__=_ARGUMENTS, **fields)
        schema = _without_titles(model.model_json_schema())
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"The tool {name!r} cannot be described to a model: {describe(error).splitlines()[0]}",
            "Define it with def, and hint its arguments with types that JSON can hold.",
        ) from error
    kept = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    description = (docstring.description or "").strip()
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": kept},
    }, model


def _field(parameter: inspect.Parameter, note: str | None) -> Any:
    """Under an alias, because pydantic keeps names such as `schema` for itself."""
    hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    options: dict[str, Any] = {"alias": parameter.name} | ({"description": note} if note else {})
    if isinstance(parameter.default, FieldInfo):
        hint = typing.Annotated[hint, parameter.default]
    elif parameter.default is not parameter.empty:
        hint = hint | None if parameter.default is None else hint
        options["default"] = parameter.default
    return typing.Annotated[hint, pydantic.Field(**options)]


def _without_titles(schema: Any) -> Any:
    """They repeat the names, and cost tokens in every prompt."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_titles(value)
        for key, value in schema.items()
        if not (key == "title" and isinstance(value, str))
    }
