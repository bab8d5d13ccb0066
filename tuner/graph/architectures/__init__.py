"""The families of Hugging Face models, each written straight over packed tokens."""

from __future__ import annotations

from typing import Any

from tuner.graph.architectures import bert, deberta, gemma3, llama, modernbert, nomic_bert, qwen2, qwen3, t5
from tuner.graph.architectures.base import Network

FAMILIES: dict[str, type[Network[Any]]] = {
    **dict.fromkeys(bert.VARIANTS, bert.Bert),
    "deberta-v2": deberta.Deberta,
    "gemma3_text": gemma3.Gemma3,
    "llama": llama.Llama,
    "modernbert": modernbert.ModernBert,
    "nomic_bert": nomic_bert.NomicBert,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "t5": t5.T5,
}
"""By config.json's `model_type`."""
