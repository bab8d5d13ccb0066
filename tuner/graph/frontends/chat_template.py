"""A tokenizer's chat template, reduced to fixed text around its messages, so that a bundle holds no template.

The template is rendered in Jinja's sandbox, as transformers renders it, with a marker for each message. The result is
then tried on awkward texts: a template that does more to a message than strip it is refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ragtune.errors import InputError
from ragtune.runtime.text_settings import ChatTemplate, Slot
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.sentence import CHAT_TEMPLATE, Layout
from tuner.graph.frontends.tokenizer_roles import special_tokens, tokenizer_setting

_Render = Callable[[Mapping[str, str]], str]

# U+001F counts as white space, so it is gone where the template strips a message.
_MARKER = "\x1f\ue000{}\ue001\x1f"
_MARKED = re.compile("(\x1f\ue000\\w+\ue001\x1f|\ue000\\w+\ue001)")
_AWKWARD = ("", " Two\n\nLines, \"quoted\" & <b>'À'</b>\\ ", "many words " * 4000)
_SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')
"""By these, sentence-transformers decides that a template wants a message as a list of typed parts."""
_TOKENIZER_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "restore_suffix")
_LONGEST_FIXED_TEXT = 1 << 16


class UnusableTemplate(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model's chat template is not supported: {reason}")


def read_chat_template(files: Files, layout: Layout, roles: Sequence[str]) -> ChatTemplate | None:
    """None if sentence-transformers would use none. `roles` are those of one input's texts."""
    if layout.is_listed and "message" not in layout.transformer.modality_config:
        return None
    if files.has(name := join(layout.folder, CHAT_TEMPLATE)):
        source = files.read(name).decode(errors="replace")
    else:
        source = tokenizer_setting(files, layout.folder, "chat_template")
    if source is None and not layout.is_listed:
        return None
    if not isinstance(source, str):
        raise UnusableTemplate("its tokenizer has none" if source is None else "its tokenizer has several")
    render = _renderer(files, layout, source)
    plain = _pieces(render, roles)
    try:
        return ChatTemplate(plain=plain, prompted=_pieces(render, ["system", *roles]))
    except UnusableTemplate:
        return ChatTemplate(plain=plain)


def _pieces(render: _Render, roles: Sequence[str]) -> tuple[str | Slot, ...]:
    marked = render({role: _MARKER.format(role) for role in roles})
    if len(marked) > _LONGEST_FIXED_TEXT:
        raise UnusableTemplate(f"it adds more than {_LONGEST_FIXED_TEXT} characters to a text")
    pieces: list[str | Slot] = []
    for piece in filter(None, _MARKED.split(marked)):
        role = piece.strip("\x1f\ue000\ue001")
        if _MARKED.fullmatch(piece) and role in roles:
            pieces.append(Slot.model_validate({"role": role, "strip": piece == piece.strip()}))
        else:
            pieces.append(piece)
    if lacking := [role for role in roles if not any(isinstance(one, Slot) and one.role == role for one in pieces)]:
        raise UnusableTemplate(f"it leaves out or changes the message with the role {lacking[0]!r}")
    template = ChatTemplate(plain=tuple(pieces), prompted=tuple(pieces))
    for turn in range(len(_AWKWARD)):
        messages = {role: _AWKWARD[(turn + at) % len(_AWKWARD)] for at, role in enumerate(roles)}
        if messages.get("system") == "":
            messages["system"] = "A prompt."  # An empty prompt makes no message.
        if template.fill(messages) != render(messages):
            raise UnusableTemplate("what it writes depends on the text of a message")
    return tuple(pieces)


def _renderer(files: Files, layout: Layout, source: str) -> _Render:
    options = (layout.transformer.processing_kwargs or {}).get("chat_template", {})
    if unread := [name for name in (*_TOKENIZER_OPTIONS, "chat_template", "continue_final_message") if name in options]:
        raise UnusableTemplate(f"the model's processing_kwargs set {unread[0]} for it")
    template, variables = _compiled(source)
    if "task" in variables - options.keys():
        raise UnusableTemplate("it reads the variable `task`")
    given = {f"{role}_token": token for role, token in special_tokens(files, layout.folder).items()}
    context = {"tools": None, "documents": None, "add_generation_prompt": False} | given | options
    modality = layout.transformer.modality_config.get("message")
    form = modality.format if modality else "auto"
    in_parts = any(sign in source for sign in _SIGNS_OF_PARTS) if form == "auto" else form == "structured"

    def render(texts: Mapping[str, str]) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in texts.items()
        ]
        try:
            return str(template.render(context | {"messages": messages}))
        except Exception as error:  # A template's expressions can raise anything.
            raise UnusableTemplate(f"it failed with {type(error).__name__}: {error!s:.200}") from None

    return render


def _compiled(source: str) -> tuple[Any, set[str]]:
    """The template, and the variables that it reads."""
    try:
        from jinja2 import TemplateError, meta, sandbox
    except ImportError:
        raise InputError("the model has a chat template, and reading one needs Jinja: pip install jinja2") from None

    def fail(reason: str) -> NoReturn:
        raise TemplateError(reason)

    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals["raise_exception"] = fail
    jinja.globals["strftime_now"] = lambda form: fail("it reads the date, so its answers would change from day to day")
    # transformers' own tag only marks the assistant's text.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    try:
        return jinja.from_string(source), meta.find_undeclared_variables(jinja.parse(source))
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise UnusableTemplate(f"it cannot be parsed: {error!s:.200}") from None
