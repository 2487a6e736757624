"""What a model is told about a tool, and the checks that it passes once, at definition."""

from __future__ import annotations

import json
from typing import Any, final

import jsonschema_rs
import msgspec

from agentlab.tools.strict_json import PayloadError, format_path, snapshot

MAX_NAME_LENGTH = 128


@final
class ToolDefinition(msgspec.Struct, frozen=True, kw_only=True):
    """A tool's name, its description, and the JSON Schema of its arguments."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})


def compile_schema(schema: dict[str, Any], **options: Any) -> jsonschema_rs.Validator:
    # The mask keeps argument values out of messages, which end up in outcomes.
    return jsonschema_rs.validator_for(
        schema, offline=True, validate_formats=False, mask="the value", **options
    )


@final
class CheckedDefinition:
    """A definition that is known to be good, compiled, and out of its author's reach."""

    __slots__ = ("_schema_text", "description", "name", "validator")

    def __init__(self, definition: ToolDefinition) -> None:
        _check_name(definition.name)
        if not isinstance(definition.description, str):
            raise TypeError("the description must be a str")
        schema = _checked_schema(definition.parameters)
        try:
            self.validator = compile_schema(schema)
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError, ValueError) as error:
            raise ValueError(
                f"its schema cannot be compiled: {getattr(error, 'message', error)}. Correct it; "
                "nothing is ever fetched, so put the target of each $ref under $defs"
            ) from error
        self.name = definition.name
        self.description = definition.description
        self._schema_text = json.dumps(schema)

    def copy(self) -> ToolDefinition:
        return ToolDefinition(
            name=self.name, description=self.description, parameters=json.loads(self._schema_text)
        )


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError("the name must be a str")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or " " in name:
        raise ValueError(
            f"choose a name of 1 to {MAX_NAME_LENGTH} printable characters with no spaces"
        )


def _checked_schema(parameters: object) -> dict[str, Any]:
    # Imported here because it takes as long to import as Trio does.
    import jsonschema

    if not isinstance(parameters, dict):
        raise TypeError("parameters must be a JSON Schema in a dict, such as {'type': 'object'}")
    try:
        schema: dict[str, Any] = snapshot(parameters, allow_surrogates=False)
    except PayloadError as error:
        raise ValueError(f"write its schema in plain JSON values: {error}") from None
    dialect: Any = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        dialect = jsonschema.validators.validator_for(schema, default=dialect)
    try:
        # Python's `re` would refuse patterns such as \p{L}, which the validator supports.
        dialect.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        where = format_path(error.absolute_path)
        raise ValueError(f"correct its schema at {where}: {error.message}") from None
    except RecursionError:
        raise ValueError("its schema is nested too deeply; move parts under $defs") from None
    if "object" not in schema.get("type", "object"):
        raise ValueError("arguments are always an object, so give its schema 'type': 'object'")
    return schema
