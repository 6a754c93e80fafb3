"""Lets a command take its options in dataclasses, each of which is a panel of `--help`."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees a group's fields in its place. A group names its panel in `title`."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [
        option.replace(kind=Parameter.KEYWORD_ONLY)
        for name, each in parameters.items()
        for option in (_options(groups[name]) if name in groups else [each])
    ]
    run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def _options(group: Any) -> Iterator[Parameter]:
    for each in signature(group).parameters.values():
        kind, shared = get_args(each.annotation)
        option = copy(shared)
        option.rich_help_panel = group.title
        yield each.replace(annotation=Annotated[kind, option])
