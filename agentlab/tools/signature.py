"""Reads a function's annotations, and calls it with the types that they declare."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, final

from msgspec import inspect as types

from agentlab.tools.decoding import Decoder, DecoderBuilder, decode_at, unchanged
from agentlab.tools.encoding import declared_result
from agentlab.tools.invocation import Invocation

_SUPPORTED = "JSON types, Literal, Enum, Struct, dataclass or TypedDict"


def source_of(function: Any) -> Any:
    """The function whose name, docstring and module stand for a callable."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


@final
class RawSignature:
    """The calling convention of `create_outcome_tool`: `execute(arguments, invocation)`."""

    wants_invocation = True
    result_type = None

    def decode(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    def call(self, function: Callable[..., Any], arguments: dict[str, Any], invocation: Any) -> Any:
        return function(arguments, invocation)


@final
class TypedSignature:
    """The calling convention of `@tool`: one parameter for each argument."""

    def __init__(
        self, function: Callable[..., Any], local_names: Mapping[str, Any], *, is_method: bool
    ) -> None:
        self.parameters: dict[str, inspect.Parameter] = {}
        self.extra_annotation: Any = inspect.Parameter.empty
        self._injected: list[str] = []
        self._positional: list[inspect.Parameter] = []
        self._decoders: dict[str, Decoder] = {}
        self._decode_extra: Decoder = unchanged
        self._hidden: set[str] = set()

        resolve = functools.partial(_resolve, source_of(function), local_names)
        signature = inspect.signature(function)
        # What a partial has bound is the host's choice, and no model may override it.
        if isinstance(function, functools.partial):
            self._hidden.update(function.keywords)
        builder = DecoderBuilder()
        for parameter in list(signature.parameters.values())[is_method:]:
            if parameter.name in self._hidden:
                continue
            try:
                self._add(parameter.replace(annotation=resolve(parameter.annotation)), builder)
            except (NameError, AttributeError, SyntaxError) as error:
                raise TypeError(
                    f"the annotation of {parameter.name!r} cannot be resolved ({error}); "
                    "define or import that type at module level, before the tool"
                ) from error
        self._hidden.update(self._injected)
        self.wants_invocation = bool(self._injected)
        try:
            self.result_type = declared_result(resolve(signature.return_annotation))
        except (NameError, AttributeError, SyntaxError):
            # A name imported only for type checking declares nothing at run time.
            self.result_type = None

    @property
    def reserved_names(self) -> list[str]:
        """Parameters that the host fills, which `**kwargs` must not let a model reach."""
        return sorted(self._hidden)

    def _add(self, parameter: inspect.Parameter, builder: DecoderBuilder) -> None:
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise TypeError(f"arguments have names, so replace *{name} with a list parameter")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self._positional.append(parameter)
        if _is_invocation(parameter.annotation):
            self._injected.append(name)
            return
        try:
            decode = builder.build(types.type_info(parameter.annotation))
        except TypeError as error:
            raise TypeError(f"annotate {name!r} with {_SUPPORTED}: {error}") from error
        if parameter.kind is parameter.VAR_KEYWORD:
            self.extra_annotation = parameter.annotation
            self._decode_extra = decode
        else:
            self.parameters[name] = parameter
            self._decoders[name] = decode

    def decode(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Build the declared types from valid arguments, or raise `PayloadError`."""
        decoded = arguments.copy()
        for name, value in arguments.items():
            decode = self._decoders.get(name, self._decode_extra)
            if decode is not unchanged and decode is not type(value):
                decoded[name] = decode_at(name, decode, value)
        return decoded

    def call(self, function: Callable[..., Any], arguments: dict[str, Any], invocation: Any) -> Any:
        for name in self._injected:
            arguments[name] = invocation
        if self._positional:
            leading = [arguments.pop(each.name, each.default) for each in self._positional]
            return function(*leading, **arguments)
        return function(**arguments)


def _resolve(source: Any, local_names: Mapping[str, Any], annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    module = sys.modules.get(getattr(source, "__module__", ""))
    global_names = getattr(source, "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    hints = typing.get_type_hints(holder, global_names, dict(local_names), include_extras=True)
    return hints["value"]


def _is_invocation(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _is_invocation(arguments[0])
    if origin in (typing.Union, UnionType):
        return all(member is NoneType or _is_invocation(member) for member in arguments)
    return annotation is Invocation
