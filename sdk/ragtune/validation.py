"""Pydantic's findings, as sentences that name the field and the cause."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

_SHOWN = 5
_TAGGED_FIELDS = ("operator", "distribution")
_MAPS = (("dims",), ("inputs",))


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
