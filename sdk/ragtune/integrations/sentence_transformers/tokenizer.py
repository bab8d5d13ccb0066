"""A bundle's tokenizer in the form that libraries expect of `model.tokenizer`."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ragtune.runtime.text_tokenizer import decoder_for

_USUAL_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|padding|>", "<|endoftext|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "bos_token": ("<s>", "<bos>"),
    "eos_token": ("</s>", "<eos>"),
}
"""tokenizer.json says which tokens are special, and not what each is for."""
_SENTENCEPIECE = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}


def transformers_tokenizer(content: bytes, max_length: int, inputs: Collection[str]) -> Any:
    fields = json.loads(content)
    fields["decoder"] = fields.get("decoder") or _decoder(fields)  # Only a tagger's bundle has one.
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    roles = {}
    for role, spellings in _USUAL_SPELLINGS.items():
        if found := [token for token in spellings if token in special]:
            roles[role] = found[0]
    if tokenizer.padding:
        roles["pad_token"] = tokenizer.padding["pad_token"]
    side = (tokenizer.truncation or {}).get("direction", "right")
    # The file's own padding and length are whatever was last used before it was saved.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    names = ["input_ids", *(["token_type_ids"] if "token_type_ids" in inputs else []), "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=max_length, truncation_side=side, model_input_names=names, **roles
    )


def _decoder(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """SentencePiece may also mark spaces as it normalises, and spell unknown characters as bytes."""
    usual = decoder_for(fields)
    if usual and usual["type"] != "Metaspace":
        return usual
    marks_spaces = usual or "▁" in json.dumps(fields.get("normalizer"), ensure_ascii=False)
    return _SENTENCEPIECE if marks_spaces else None
