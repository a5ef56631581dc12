"""Python functions as tools, and TRL-style environments, whose methods are their tools."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from art_unsloth.columns import spelling_of
from art_unsloth.errors import InputError, describe, excerpt, suggest
from art_unsloth.threads import settle
from art_unsloth.types import Env, Message, Task, ToolSchema, as_messages

_ARGUMENTS = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
Factory = Callable[[], Any]


class WrongArgumentsError(Exception):
    """A call's arguments do not fit the tool's signature."""


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    schema: ToolSchema
    _model: type[pydantic.BaseModel] | None = None  # unless it came with its schema

    @classmethod
    def of(cls, function: Any) -> "Tool":
        """From a function, or from a pair of a function and its OpenAI-style schema."""
        if isinstance(function, Tool):
            return function
        if isinstance(function, tuple | list) and len(function) == 2 and callable(function[0]):
            return cls(function[0], _checked(function[1]))
        if callable(function) and isinstance(getattr(function, "schema", None), Mapping):
            return cls(function, _checked(function.schema))
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"{excerpt(function)} is not a function.", "Give a function.")
        # Every episode has its own bound methods, and all share one description.
        is_bound = inspect.ismethod(function)
        return cls(function, *_describe(function.__func__ if is_bound else function, is_bound))

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to run, with the arguments converted to the hinted types."""
        if self._model is None:
            if fault := faults_in(arguments, self.schema):
                raise WrongArgumentsError(fault)
            return functools.partial(self.function, **arguments)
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


def _checked(schema: Any) -> ToolSchema:
    """It takes the forms of Chat Completions and of the Responses API."""
    import jsonschema

    try:
        given = schema.get("function", schema)
        parameters = given.get("parameters") or {"type": "object", "properties": {}}
        jsonschema.validators.validator_for(parameters).check_schema(parameters)
        described = {"name": given["name"].strip(), "description": given.get("description") or ""}
    except (AttributeError, KeyError, TypeError, jsonschema.SchemaError) as error:
        raise InputError(
            f"{excerpt(schema)} is not a tool's schema: {describe(error).splitlines()[0]}",
            'Write it as {"name": ..., "description": ..., "parameters": a JSON schema}.',
        ) from error
    return {"type": "function", "function": described | {"parameters": parameters}}


def faults_in(arguments: dict[str, Any], schema: ToolSchema) -> str:
    """How a call's arguments differ from its tool's schema. It is empty if they fit."""
    import jsonschema
    import referencing

    parameters = schema["function"].get("parameters") or {}
    # With an empty registry, a $ref is never fetched. A broken schema is not the model's fault.
    with suppress(Exception):
        kind = jsonschema.validators.validator_for(parameters)
        errors = kind(parameters, registry=referencing.Registry()).iter_errors(arguments)
        return "; ".join(": ".join([*map(str, error.path), error.message]) for error in errors)
    return ""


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
    excess = len(text) - limit
    return f"{text[:limit]} [cut: {excess} more characters]" if excess > 0 else text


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
        if not fields and any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise InputError(
                f"The tool {name!r} names no arguments, so the model would not know what to pass.",
                "Name them, or give the pair (function, schema) with an OpenAI-style schema.",
            )
        model = pydantic.create_model(name, __config__=_ARGUMENTS, **fields)
        schema = _without_titles(model.model_json_schema())
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"The tool {name!r} cannot be described to a model: {describe(error).splitlines()[0]}",
            "Define it with def, and hint its arguments with types that JSON can hold.",
        ) from error
    kept = {k: schema[k] for k in ("type", "properties", "required", "$defs") if k in schema}
    description = (docstring.description or "").strip()
    described = {"name": name, "description": description, "parameters": kept}
    return {"type": "function", "function": described}, model


def _field(parameter: inspect.Parameter, note: str | None) -> Any:
    """Each field has an alias, because pydantic reserves names such as `schema`."""
    hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    options: dict[str, Any] = {"alias": parameter.name} | ({"description": note} if note else {})
    if isinstance(parameter.default, FieldInfo):
        hint = typing.Annotated[hint, parameter.default]
    elif parameter.default is not parameter.empty:
        hint = hint | None if parameter.default is None else hint
        options["default"] = parameter.default
    return typing.Annotated[hint, pydantic.Field(**options)]


def _without_titles(schema: Any) -> Any:
    """Titles only repeat the names, and would cost tokens in every prompt."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_titles(value)
        for key, value in schema.items()
        if not (key == "title" and isinstance(value, str))
    }


class TrlEnv(Env):
    """Adapts a class written for TRL's `environment_factory`, whose public methods are tools.

    If there are several factories, each task's `environment` column picks one.
    """

    def __init__(self, factory: Factory | Mapping[str, Factory]) -> None:
        self._factory = factory
        self.instance: Any = None

    def reset(self, task: Task) -> list[Message]:
        row = {"answer": task.answer, **task.info, "prompt": task.prompt}
        factory = self._factory
        if isinstance(factory, Mapping):
            column = spelling_of("environment", row) or "environment"
            if (name := row.pop(column, None)) not in factory:
                cause = f"its `environment` column holds {name!r}."
                raise InputError(cause, suggest(str(name), factory))
            factory = factory[name]
        self.instance = factory()
        observation = settle(self.instance.reset(**_accepted(self.instance.reset, row)))
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        self.tools = [
            getattr(self.instance, name) for name, each in methods if _is_tool(name, each)
        ]
        *earlier, last = task.prompt or [{"role": "user", "content": ""}]
        (added,) = as_messages({"role": "user", "content": observation or ""})  # text, or its parts
        return [*earlier, {**last, "content": last["content"] + added["content"]}]

    def get_reward(self) -> Any:
        return self.instance.get_reward() if hasattr(self.instance, "get_reward") else None

    def close(self) -> Any:
        close = getattr(self.instance, "close", None)
        return close() if close and not inspect.signature(close).parameters else None


def _is_tool(name: str, method: Any) -> bool:
    if name == "close":  # TRL requires a docstring, so a close() without one is not a tool
        return bool(method.__doc__)
    return not name.startswith("_") and name not in ("reset", "get_reward")


def _accepted(reset: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(reset).parameters
    named = {name: row[column] for name in parameters if (column := spelling_of(name, row))}
    if "task" not in named and (task := parameters.get("task")) and task.default is task.empty:
        raise InputError("reset() takes a task, but this is not an au.Env.", "Subclass au.Env.")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return row | named
    return named
