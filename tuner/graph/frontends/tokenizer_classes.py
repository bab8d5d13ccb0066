"""What transformers 5 makes of a vocabulary. Its classes keep nothing else of tokenizer.json, and build the rest."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

Json = dict[str, Any]
Marks = Mapping[str, tuple[str, int]]
"""Special tokens and their ids, by role."""
GENERIC = "TokenizersBackend"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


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
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    legacy: bool | None = None
    split_by_punct: bool | None = None
    extra_ids: int = Field(default=100, ge=0, le=100_000)


@dataclass(frozen=True)
class TokenizerClass:
    model: str
    """The type of vocabulary that it takes."""
    stages: Callable[[Json, TokenizerConfig, str], Json]
    """From the saved tokenizer, the settings and the unknown token: the normalizer, pre-tokenizer and model."""
    tokens: Mapping[str, str | Json]
    """Its special tokens, by role."""
    pair: str | None = "cls A sep sep B sep"
    """The roles around two texts. Those around one end with the first role after A. None keeps what the file says."""
    has_token_types: bool = False
    """Whether the model is given them, unless `model_input_names` says otherwise."""
    tells_texts_apart: bool = False
    """Whether a second text has the type 1."""
    extra_tokens: tuple[str, ...] = ()
    has_sentinels: bool = False
    """Whether its `extra_tokens` are T5's `<extra_id_0>` and so on."""
    resets_special_tokens: bool = False
    """Whether it drops what the files say of how they match, such as `lstrip`."""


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


def _qwen(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    stages = _byte_pairs(saved, config, unknown)
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    splitters = [words, stages["pre_tokenizer"] | {"use_regex": False}]
    return stages | {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters}}


def _pairs_with_byte_fallback(saved: Json, unknown: str | None) -> Json:
    pairs = {"type": "BPE", "vocab": saved["model"]["vocab"], "merges": saved["model"]["merges"]}
    return pairs | {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}


def _metaspace(scheme: str, *, split: bool = True) -> Json:
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": split}


def _llama(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    scheme = "never" if config.add_prefix_space is False else "always" if config.legacy else "first"
    return {"pre_tokenizer": _metaspace(scheme, split=False), "model": _pairs_with_byte_fallback(saved, None)}


def _gemma(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        "model": _pairs_with_byte_fallback(saved, unknown),
    }


def _character_table(saved: Json) -> Json | None:
    """SentencePiece's normalisation."""
    normalizer = saved.get("normalizer") or {}
    return next((one for one in normalizer.get("normalizers", [normalizer]) if one.get("type") == "Precompiled"), None)


def _unigrams(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    scheme = "never" if config.add_prefix_space is False else "always"
    return {
        "normalizer": _character_table(saved),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _metaspace(scheme)]},
        "model": {"type": "Unigram", "vocab": saved["model"]["vocab"], "unk_id": 3, "byte_fallback": False},
    }


def _unigrams_with_own_unknown(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    stages = _unigrams(saved, config, unknown)
    stages["model"]["unk_id"] = next((at for at, (one, _) in enumerate(saved["model"]["vocab"]) if one == unknown), 0)
    return stages


def _t5(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    stages = _unigrams(saved, TokenizerConfig(), unknown)
    stages["model"]["unk_id"] = 2
    return stages


def _deberta(saved: Json, config: TokenizerConfig, unknown: str) -> Json:
    def one_space(pattern: str) -> Json:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}

    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    normalizers = [{"type": "Lowercase"}] if config.do_lower_case else []
    if table := _character_table(saved):
        normalizers += [table, strip, one_space(" {2,}")]
    else:
        normalizers += [one_space(r"\s{2,}|[\n\r\t]"), {"type": "NFC"}, strip]
    splitters = [{"type": "Punctuation", "behavior": "Isolated"}] if config.split_by_punct else []
    splitters.append(_metaspace("first" if config.add_prefix_space is False else "always"))
    vocabulary = saved["model"]["vocab"]
    unknown_id = vocabulary.index([unknown, 0]) if [unknown, 0] in vocabulary else 1
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": unknown_id, "byte_fallback": False},
    }


_BRACKETED = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ANGLED = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_MASK_WITH_ITS_SPACE: Json = {"mask": {"content": "<mask>", "lstrip": True}}

_BERT_PAIR = "cls A sep B sep"
_BERT = TokenizerClass("WordPiece", _word_pieces, _BRACKETED, _BERT_PAIR, has_token_types=True, tells_texts_apart=True)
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
    "gpt2": TokenizerClass("BPE", _byte_pairs, dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>"), None),
    "qwen2": TokenizerClass(
        "BPE", _qwen, dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>"), None, resets_special_tokens=True
    ),
    "llama": TokenizerClass("BPE", _llama, {role: _ANGLED[role] for role in ("unk", "bos", "eos")}, None),
    "gemma": TokenizerClass("BPE", _gemma, {role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}, None),
    "t5": TokenizerClass(
        "Unigram", _t5, {role: _ANGLED[role] for role in ("unk", "eos", "pad")}, "A eos B eos", has_sentinels=True
    ),
    "debertav2": replace(_BERT, model="Unigram", stages=_deberta, tokens=_BRACKETED | {"bos": "[CLS]", "eos": "[SEP]"}),
}
_BY_MODEL_TYPE = {
    **_CLASSES,
    **dict.fromkeys(("distilbert", "ernie", "megatron-bert", "nomic_bert"), _BERT),
    **dict.fromkeys(("data2vec-text", "roberta-prelayernorm"), _ROBERTA),
    **dict.fromkeys(("xlm-roberta", "xmod", "gte", "jina_embeddings_v3"), _XLM_ROBERTA),
    "qwen3": _CLASSES["qwen2"],
    "gemma3_text": _CLASSES["gemma"],
    "deberta-v2": _CLASSES["debertav2"],
}


def class_name(name: str | None, model_type: str, saved: Json) -> str | None:
    """The class that transformers takes in place of `name`, which many published files have wrong."""
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    if model_type == "modernbert" or (model_type == "llama" and not name):
        return GENERIC
    stages = [stage for key, stage in saved.items() if key not in ("model", "added_tokens")]
    if (name or "").removesuffix("Fast") == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(stages):
        return GENERIC
    return name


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


def ends_framing(config: TokenizerConfig, marks: Marks) -> Json:
    """The post-processor of a class without a framing of its own, for a vocabulary that comes without one."""
    first = ["bos"] if config.add_bos_token and "bos" in marks else []
    last = ["eos"] if config.add_eos_token and "eos" in marks else []
    processor = framing(" ".join([*first, "A", *last, *first, "B", *last]), marks, False)
    return processor | {"single": processor["pair"][: len(processor["pair"]) // 2]}


def without_token_types(processor: Json) -> Json:
    """A saved post-processor, for a class that gives the model no token types."""
    match processor.get("type"):
        case "BertProcessing":
            return framing(_BERT_PAIR, {role: tuple(processor[role]) for role in ("cls", "sep")}, False)
        case "TemplateProcessing":
            pair = [{kind: one | {"type_id": 0} for kind, one in part.items()} for part in processor["pair"]]
            return processor | {"pair": pair}
        case "Sequence":
            framers = [one for one in processor["processors"] if one["type"] != "ByteLevel"] or [{}]
            return without_token_types(framers[0]) if len(framers) == 1 else processor
        case "RobertaProcessing":
            return processor
    return ends_framing(TokenizerConfig(), {})  # There is none, or ByteLevel, which only trims offsets.
