"""A bundle's tokenizer in the form that libraries expect of `model.tokenizer`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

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


def transformers_tokenizer(content: bytes, max_length: int, inputs: Collection[str]) -> Any:
    tokenizer = Tokenizer.from_buffer(content)
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    roles = {
        role: found[0] for role, usual in _USUAL_SPELLINGS.items() if (found := [*filter(special.__contains__, usual)])
    }
    if tokenizer.padding:
        roles["pad_token"] = tokenizer.padding["pad_token"]
    side = (tokenizer.truncation or {}).get("direction", "right")
    # The file's own padding and length are whatever was last used before it was saved.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.decoder = tokenizer.decoder or _decoder(tokenizer)
    names = ["input_ids", *(["token_type_ids"] if "token_type_ids" in inputs else []), "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=max_length, truncation_side=side, model_input_names=names, **roles
    )


def _decoder(tokenizer: Any) -> Any:
    """Only a tagger's bundle has one. It undoes the marks that the other stages put on pieces of words."""
    if isinstance(tokenizer.model, models.WordPiece):
        return decoders.WordPiece(tokenizer.model.continuing_subword_prefix)
    stages = b"".join(each.__getstate__() for each in (tokenizer.normalizer, tokenizer.pre_tokenizer) if each).decode()
    if '"ByteLevel"' in stages:
        return decoders.ByteLevel()
    if "▁" in stages:
        spaces = decoders.Replace("▁", " ")
        return decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)])
    return None
