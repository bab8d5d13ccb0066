"""Validation that counts before it looks, and its findings as sentences that name the field and the cause."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, BeforeValidator, GetCoreSchemaHandler, model_validator
from pydantic_core import PydanticKnownError, core_schema

_SHOWN = 5
_MOST_FIELDS = 100
_TAGGED_FIELDS = ("operator", "distribution", "window")
_MAPS = (("dims",), ("inputs",), ("outputs",))


@dataclass(frozen=True)
class AtMost:
    """For a list or a map. Pydantic's `max_length` comes after a finding, of about a kilobyte, for each faulty item."""

    count: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(self._check, {**handler(source), "max_length": self.count})

    def _check(self, value: object) -> object:
        if isinstance(value, list | tuple | dict) and len(value) > self.count:
            context = {"field_type": "Value", "max_length": self.count, "actual_length": len(value)}
            raise PydanticKnownError("too_long", context)
        return value


def _has_few_fields(value: object) -> object:
    if isinstance(value, dict) and len(value) > _MOST_FIELDS:
        raise ValueError(f"there are {len(value):,} fields, and no object here has more than {_MOST_FIELDS}")
    return value


FEW_FIELDS = BeforeValidator(_has_few_fields)
"""For a dataclass, since each unknown field would be a finding too."""


class Counted(BaseModel):
    """A model of what others send. Its fields are counted first."""

    @model_validator(mode="before")
    @classmethod
    def _count_fields(cls, value: object) -> object:
        return _has_few_fields(value)


def explain(errors: Sequence[Mapping[str, Any]]) -> str:
    lines = [_explain_one(error) for error in errors[:_SHOWN]]
    if len(errors) > _SHOWN:
        lines.append(f"and {len(errors) - _SHOWN} more")
    return "; ".join(lines)


def _explain_one(error: Mapping[str, Any]) -> str:
    place = _place(error["loc"])
    context, given = error.get("ctx", {}), reprlib.repr(error.get("input"))
    match error["type"]:
        case "missing":
            return f"{place or 'a JSON object'} is required"
        case "extra_forbidden":
            return f"unknown field {place}"
        case "value_error":
            cause = str(context["error"])
        case "union_tag_invalid":
            tag = reprlib.repr(context["tag"])
            name = context["discriminator"].strip("'")
            cause = f"{name} {tag} is not supported: the choices are {context['expected_tags']}"
        case "union_tag_not_found":
            cause = f"the field {context['discriminator']} is required"
        case "literal_error":
            cause = f"{given} is not supported: it must be {context['expected']}"
        case "string_pattern_mismatch" if "operator" in error["loc"]:
            cause = f"{given} is not a name: use up to 64 letters, digits and _, and start with a letter"
        case "string_too_long" | "too_long":
            cause = f"is too long: the limit is {context['max_length']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            cause = f"must be a JSON object, not {given}"
        case _:
            cause = f"{error['msg'].replace('Input should', 'must', 1)}, not {given}"
    return f"{place}: {cause}" if place else cause


def _place(location: Sequence[int | str]) -> str:
    # Pydantic puts a union's tag after its field, where the user wrote no such key.
    tags = {at + 1 for at, part in enumerate(location) if part in _TAGGED_FIELDS}
    tags |= {at + 3 for at, part in enumerate(location) if part == "expression" and location[at + 1 : at + 2] in _MAPS}
    parts = [part for at, part in enumerate(location) if at not in tags]
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in parts).lstrip(".")
