"""Inspects pydantic fields, for the flags, request checks and reference page that derive from them."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices
from pydantic.fields import FieldInfo


def field_names(name: str, field: FieldInfo) -> list[str]:
    """Return a field's name, then its aliases."""
    alias = field.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return list(dict.fromkeys([name, *(each for each in aliases if isinstance(each, str))]))


def choices(field: FieldInfo) -> list[str]:
    """Return the values of a `Literal` field."""
    return [
        str(value)
        for kind in admitted_types(field.annotation)
        if get_origin(kind) is Literal
        for value in get_args(kind)
    ]


def shown_default(field: FieldInfo) -> str:
    """Return the default as a user would type it, or "" if there is none or the description states it."""
    default = None if field.is_required() or field.default_factory else field.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if default is None or "default" in (field.description or "").lower():
        return ""
    return ",".join(map(str, default)) if isinstance(default, list | tuple) else str(default)


def admitted_types(annotation: Any) -> list[Any]:
    """Return the types that an annotation admits, without None."""
    if get_origin(annotation) is Annotated:
        return admitted_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [kind for member in get_args(annotation) for kind in admitted_types(member)]
    return [] if annotation is type(None) else [annotation]
