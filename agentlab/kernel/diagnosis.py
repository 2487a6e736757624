"""Lists the errors of invalid arguments, as far as that is affordable on the event loop.

The verdict is always cheap, but the validator builds every error before it yields the first. A
million wrong items would take seconds, and a recursive union takes time exponential in its depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jsonschema_rs import ValidationError

from agentlab.tools.definition import CheckedDefinition, compile_schema

# Values times the union branches that may visit each.
MAX_DIAGNOSED_VISITS = 5_000
MAX_MISSING_IN_LARGE_ARGUMENTS = 1_000
KEPT_ITEMS = 20


def list_errors(
    definition: CheckedDefinition, arguments: Any
) -> tuple[list[ValidationError], bool]:
    """The errors found, and whether they are all that there are."""
    validator = definition.validator
    schema = definition.copy().parameters
    if _exceeds_visits(arguments, 1):
        if _recursive_branches(schema) > 1:
            return [], False
        if not _lacks_only_a_few_fields(schema, arguments):
            # Even a union's first error holds every error of every branch.
            if any("anyOf" in each or "oneOf" in each for each in _objects(schema)):
                return _errors_in_beginning(definition, arguments), False
            try:
                validator.validate(arguments)
            except ValidationError as error:
                return [error], False
    elif _exceeds_visits(arguments, _recursive_branches(schema)):
        return [], False
    return list(validator.iter_errors(arguments)), True


def _errors_in_beginning(definition: CheckedDefinition, arguments: Any) -> list[ValidationError]:
    beginning = _cut_arrays(arguments)
    if _exceeds_visits(beginning, 1):
        return []
    errors = definition.validator.iter_errors(beginning)
    return [error for error in errors if error.kind.name not in ("minItems", "contains")][:1]


def _cut_arrays(node: Any) -> Any:
    if type(node) is dict:
        return {key: _cut_arrays(item) for key, item in node.items()}
    return [_cut_arrays(item) for item in node[:KEPT_ITEMS]] if type(node) is list else node


def _exceeds_visits(arguments: dict[str, Any], branches: int) -> bool:
    visits = 0
    pending: list[tuple[Any, int]] = [(arguments, 1)]
    while pending:
        container, weight = pending.pop()
        visits += weight * len(container)
        if visits > MAX_DIAGNOSED_VISITS:
            return True
        for item in container.values() if type(container) is dict else container:
            if type(item) is dict or type(item) is list:
                # A list in an object is one level of a tree, not two.
                same_level = type(item) is list and type(container) is dict
                pending.append((item, weight if same_level else weight * branches))
    return False


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if type(node) is dict:
        yield node
    if type(node) is dict or type(node) is list:
        for child in node.values() if type(node) is dict else node:
            yield from _objects(child)


def _references(node: Any) -> set[str]:
    return {
        target
        for each in _objects(node)
        for keyword in ("$ref", "$dynamicRef", "$recursiveRef")
        if isinstance(target := each.get(keyword), str)
    }


def _recursive_branches(schema: dict[str, Any]) -> int:
    """The most branches that any one union has which can lead to a cycle of references."""
    targets = {
        f"#/{section}/{name}": _references(subschema)
        for section in ("$defs", "definitions")
        if type(schema.get(section)) is dict
        for name, subschema in schema[section].items()
    }
    # Whatever cannot be shown to end is taken for recursive.
    finite: set[str] = set()
    while ended := {name for name in targets.keys() - finite if targets[name] <= finite}:
        finite |= ended
    counts = [
        sum(not _references(branch) <= finite for branch in each[keyword])
        for each in _objects(schema)
        for keyword in ("anyOf", "oneOf")
        if type(each.get(keyword)) is list
    ]
    return max([1, *counts])


def _lacks_only_a_few_fields(schema: dict[str, Any], arguments: Any) -> bool:
    """Validate with missing fields forgiven, up to a number."""
    missing = 0

    class Forgiving:
        def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
            self.demand = value

        def validate(self, instance: Any) -> None:
            nonlocal missing
            if type(instance) is dict:
                names = self.demand
                if type(names) is dict:
                    names = [name for key in names.keys() & instance.keys() for name in names[key]]
                missing += sum(name not in instance for name in names)
            if missing > MAX_MISSING_IN_LARGE_ARGUMENTS:
                raise ValueError("too many fields are missing")

    keywords = {"required": Forgiving, "dependentRequired": Forgiving}
    return compile_schema(schema, keywords=keywords).is_valid(arguments)
