"""How the supported Hugging Face encoders differ. All are stacks of post-norm layers, under different names."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    prefix: str
    """Before the encoder's names in the checkpoint of a model with a head."""
    layer: str = "encoder.layer"
    projections: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    classifier: tuple[str, str, str] = ("pooler.dense", "tanh", "classifier")
    """A linear layer on the first token, an activation, and the linear layer that gives the logits."""
    token_types: bool = True
    positions_after_pad: bool = False
    fixed_pad_id: int | None = None
    fixed_eps: float | None = None
    """These two are in transformers' code, whatever the configuration says."""
    relative_bias: str | None = None


_ROBERTA = Family("roberta", classifier=("classifier.dense", "tanh", "classifier.out_proj"), positions_after_pad=True)

FAMILIES = {
    "bert": Family("bert"),
    "distilbert": Family(
        "distilbert",
        layer="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        widen="ffn.lin1",
        narrow="ffn.lin2",
        output_norm="output_layer_norm",
        classifier=("pre_classifier", "relu", "classifier"),
        token_types=False,
        fixed_eps=1e-12,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        token_types=False,
        fixed_pad_id=1,
        relative_bias="encoder.relative_attention_bias",
    ),
}
