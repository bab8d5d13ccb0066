"""What transformers 5 makes of a vocabulary. Its classes keep nothing else of tokenizer.json, and build the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat

Json = dict[str, Any]
Marks = Mapping[str, tuple[str, int]]
"""Special tokens and their ids, by role."""


class TokenizerConfig(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    tokenizer_class: str | None = None
    model_max_length: PositiveFloat | None = None
    model_input_names: list[str] | None = None
    truncation_side: Literal["left", "right"] | None = None
    split_special_tokens: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None


@dataclass(frozen=True)
class TokenizerClass:
    model: str
    """The type of vocabulary that it takes."""
    stages: Callable[[Json, TokenizerConfig, str], Json]
    """From the saved tokenizer, the settings and the unknown token: the normalizer, pre-tokenizer and model."""
    tokens: Mapping[str, str | Json]
    """Its special tokens, by role."""
    pair: str = "cls A sep sep B sep"
    """The roles around two texts. Those around one end with the first role after A."""
    has_token_types: bool = False
    """Whether the model is given them, unless `model_input_names` says otherwise."""
    tells_texts_apart: bool = False
    """Whether a second text has the type 1."""
    extra_tokens: tuple[str, ...] = ()


def _word_pieces(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    cleaning = {
        "clean_text": True,
        "handle_chinese_chars": config.tokenize_chinese_chars is not False,
        "strip_accents": config.strip_accents,
        "lowercase": config.do_lower_case is not False,
    }
    pieces = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": saved["model"]["vocab"], **pieces},
    }


def _byte_pairs(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": bool(config.add_prefix_space), "trim_offsets": True},
        "model": {"type": "BPE", "vocab": saved["model"]["vocab"], "merges": saved["model"]["merges"]},
    }


def _unigrams(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    normalizer = saved.get("normalizer") or {}
    tables = [one for one in normalizer.get("normalizers", [normalizer]) if one.get("type") == "Precompiled"]
    scheme = "never" if config.add_prefix_space is False else "always"
    spaces = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme}]
    return {
        "normalizer": tables[0] if tables else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": spaces},
        "model": {"type": "Unigram", "vocab": saved["model"]["vocab"], "unk_id": 3, "byte_fallback": False},
    }


def _unigrams_with_own_unknown(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    stages = _unigrams(saved, config, unknown)
    stages["model"]["unk_id"] = next((at for at, (one, _) in enumerate(saved["model"]["vocab"]) if one == unknown), 0)
    return stages


_BRACKETED = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ANGLED = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_MASK_WITH_ITS_SPACE: Json = {"mask": {"content": "<mask>", "lstrip": True}}

_BERT = TokenizerClass(
    "WordPiece", _word_pieces, _BRACKETED, "cls A sep B sep", has_token_types=True, tells_texts_apart=True
)
_ROBERTA = TokenizerClass("BPE", _byte_pairs, _ANGLED)
_XLM_ROBERTA = TokenizerClass("Unigram", _unigrams, _ANGLED, "bos A eos eos B eos")
_CLASSES = {
    **dict.fromkeys(("bert", "electra", "convbert", "squeezebert", "mobilebert", "layoutlm"), _BERT),
    **dict.fromkeys(("roberta", "bart", "longformer"), _ROBERTA),
    "distilbert": replace(_BERT, has_token_types=False),
    "mpnet": TokenizerClass("WordPiece", _word_pieces, _ANGLED | {"unk": "[UNK]"} | _MASK_WITH_ITS_SPACE),
    "xlmroberta": _XLM_ROBERTA,
    "camembert": replace(
        _XLM_ROBERTA,
        stages=_unigrams_with_own_unknown,
        tokens=_ANGLED | _MASK_WITH_ITS_SPACE,
        extra_tokens=("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"),
    ),
}
_BY_MODEL_TYPE = {
    **_CLASSES,
    **dict.fromkeys(("distilbert", "ernie", "megatron-bert", "nomic_bert"), _BERT),
    **dict.fromkeys(("data2vec-text", "roberta-prelayernorm"), _ROBERTA),
    **dict.fromkeys(("xlm-roberta", "xmod", "gte", "jina_embeddings_v3"), _XLM_ROBERTA),
}


def class_of(name: str | None, model_type: str) -> TokenizerClass | None:
    """None for a class that takes tokenizer.json as it is."""
    if name:
        return _CLASSES.get(name.removesuffix("Fast").removesuffix("Tokenizer").lower())
    return _BY_MODEL_TYPE.get(model_type)


def framing(pair: str, marks: Marks, has_token_types: bool) -> Json:
    """The post-processor that puts special tokens around one text or two."""
    roles = pair.split()
    second = roles.index("B")
    parts = [
        {"Sequence" if role in "AB" else "SpecialToken": {"id": role, "type_id": int(has_token_types and at >= second)}}
        for at, role in enumerate(roles)
    ]
    named = {role: {"id": role, "ids": [marks[role][1]], "tokens": [marks[role][0]]} for role in roles if role in marks}
    return {
        "type": "TemplateProcessing",
        "single": parts[: roles.index("A") + 2],
        "pair": parts,
        "special_tokens": named,
    }


def without_token_types(processor: Json) -> Json:
    """A saved post-processor, for a class that gives the model no token types."""
    match processor.get("type"):
        case "BertProcessing":
            return framing(_BERT.pair, {role: tuple(processor[role]) for role in ("cls", "sep")}, False)
        case "TemplateProcessing":
            pair = [{kind: one | {"type_id": 0} for kind, one in part.items()} for part in processor["pair"]]
            return processor | {"pair": pair}
        case "Sequence":
            framers = [one for one in processor["processors"] if one["type"] != "ByteLevel"] or [{}]
            return without_token_types(framers[0]) if len(framers) == 1 else processor
        case "RobertaProcessing":
            return processor
    bare = framing("A B", {}, False)  # There is none, or ByteLevel, which only trims offsets.
    return bare | {"single": bare["pair"][:1]}
