"""Turns the rich types that a return annotation declares into JSON values.

Only a value that is what its position declares is touched. All else is left for the strict
snapshot that follows, which is why `msgspec.to_builtins` cannot do the whole job.
"""

from __future__ import annotations

import typing
from types import UnionType
from typing import Any

import msgspec
from msgspec import inspect as types

from agentlab.tools.decoding import COLLECTIONS, TEXT_TYPES, RecordType, bare, class_of
from agentlab.tools.strict_json import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
    PayloadError,
)

_ANY = types.AnyType()


def declared_result(annotation: Any) -> types.Type | None:
    """The type to encode results by, or None where the annotation declares only plain JSON."""
    info = _describe(annotation)
    return info if _is_rich(info, set()) else None


def _describe(annotation: Any) -> types.Type:
    try:
        return types.type_info(annotation)
    except (TypeError, NameError):
        pass
    # msgspec refuses unions that it could not decode, such as `Order | dict`. Encoding can.
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return types.UnionType(tuple(map(_describe, arguments)))
    if origin is list:
        return types.ListType(_describe(arguments[0]))
    if origin is dict:
        return types.DictType(_describe(arguments[0]), _describe(arguments[1]))
    return _ANY


def _is_rich(info: types.Type, seen: set[Any]) -> bool:
    info = bare(info)
    parts: list[types.Type]
    match info:
        case types.ListType():
            parts = [info.item_type]
        case types.DictType():
            if isinstance(bare(info.key_type), types.IntType):
                return True
            parts = [info.key_type, info.value_type]
        case types.UnionType():
            parts = list(info.types)
        case types.TypedDictType():
            parts = [] if info.cls in seen else [field.type for field in info.fields]
            seen.add(info.cls)
        case _:
            rich = RecordType | types.CollectionType | types.TupleType | types.EnumType
            return isinstance(info, rich) or type(info) in TEXT_TYPES
    return any(_is_rich(part, seen) for part in parts)


def _fit(info: types.Type, value: Any) -> int:
    """2 if `value` is exactly the declared class, 1 for a subclass that may stand in, else 0."""
    cls: Any
    if isinstance(info, types.DictType | types.TypedDictType):
        return 2 * (type(value) is dict)
    if isinstance(info, types.CollectionType | types.TupleType):
        return 2 * (type(value) is COLLECTIONS.get(type(info), tuple))
    if isinstance(info, RecordType):
        cls = class_of(info)
    elif isinstance(info, types.EnumType):
        cls = info.cls
    elif type(info) in TEXT_TYPES:
        cls = TEXT_TYPES[type(info)][0]
    else:
        return 0
    return (type(value) is cls) + isinstance(value, cls)


class ResultEncoder:
    """Encodes one result."""

    def __init__(self) -> None:
        self._values_left = MAX_VALUES
        # A shared value is encoded once; the snapshot then measures and unshares it. The original
        # is kept so that its id cannot be used again.
        self._done: dict[tuple[int, int], tuple[Any, Any]] = {}

    def encode(self, info: types.Type, value: Any, depth: int = 1) -> Any:
        info = bare(info)
        if isinstance(info, types.UnionType):
            info = max(map(bare, info.types), key=lambda member: _fit(member, value))
        if not _fit(info, value):
            return value
        if isinstance(info, types.EnumType):
            return value.value
        if type(info) in TEXT_TYPES:
            return msgspec.to_builtins(value)
        if depth > MAX_DEPTH:
            raise PayloadError(TOO_DEEP)
        key = (id(info), id(value))
        if key not in self._done:
            self._done[key] = (value, self._container(info, value, depth))
        return self._done[key][1]

    def _container(self, info: types.Type, value: Any, depth: int) -> Any:
        self._values_left -= len(info.fields if isinstance(info, RecordType) else value)
        if self._values_left < 0:
            raise PayloadError(TOO_MANY_VALUES)
        parts: list[tuple[Any, types.Type, Any]]
        as_list = True
        match info:
            case types.CollectionType():
                parts = [(index, info.item_type, item) for index, item in enumerate(value)]
            case types.TupleType():
                declared = dict(enumerate(info.item_types))
                parts = [(i, declared.get(i, _ANY), item) for i, item in enumerate(value)]
            case types.DictType():
                as_list = False
                parts = [(self._key(info, key), info.value_type, value[key]) for key in value]
            case types.TypedDictType():
                as_list = False
                by_name = {field.name: field.type for field in info.fields}
                parts = [(key, by_name.get(key, _ANY), value[key]) for key in value]
            case _:
                assert isinstance(info, RecordType)
                as_list = isinstance(info, types.NamedTupleType) or getattr(
                    info, "array_like", False
                )
                parts = _record_parts(info, value, keep_all=as_list)
        encoded = {}
        for step, part_info, part in parts:
            try:
                encoded[step] = self.encode(part_info, part, depth + 1)
            except PayloadError as error:
                error.inside(step if isinstance(step, str | int) else "?")
                raise
        if len(encoded) < len(parts):
            raise PayloadError("two keys are the same in JSON")
        return list(encoded.values()) if as_list else encoded

    def _key(self, info: types.DictType, key: Any) -> Any:
        declared = bare(info.key_type)
        encoded = self.encode(declared, key)
        is_declared_int = isinstance(declared, types.IntType) or encoded is not key
        return str(encoded) if type(encoded) is int and is_declared_int else encoded


def _record_parts(
    info: RecordType, record: Any, *, keep_all: bool
) -> list[tuple[Any, types.Type, Any]]:
    parts: list[tuple[Any, types.Type, Any]] = []
    omit_defaults = False
    if isinstance(info, types.StructType):
        config = record.__struct_config__
        omit_defaults = config.omit_defaults and not keep_all
        if config.tag is not None:
            parts.append((config.tag_field, _ANY, config.tag))
    for field in info.fields:
        value = getattr(record, field.name)
        is_unset = value is msgspec.UNSET and not keep_all
        if not is_unset and not (omit_defaults and _is_default(field, value)):
            parts.append((field.encode_name, field.type, value))
    return parts


def _is_default(field: types.Field, value: Any) -> bool:
    return value is field.default or (type(value) is field.default_factory and not value)
