"""A tiny random model of each family, variant and head, and what transformers makes of it.

PyTorch must not share a process with TVM, so `make_families.py` runs as a child, once for the whole test session.
"""

from dataclasses import dataclass, field

LONGEST = 72
LENGTHS = (1, 2, 9, 31, LONGEST)
"""Beyond every window, and every table of distances."""
VOCABULARY = 100
PAD = 3
ASKED = [7, 99, 0]
"""The tokens whose logits a causal language model gives."""


@dataclass(frozen=True)
class Case:
    architecture: str
    config: dict
    """As config.json has it."""
    head: str = ""
    """The one that is compared."""
    dtype: str = "float32"
    hides_keys: bool = False
    as_read: dict = field(default_factory=dict)
    """Settings of config.json that transformers knows only by other names."""


def _case(architecture, base, *, head=None, dtype="float32", hides_keys=False, as_read=None, **changes):
    own = architecture.partition("For")[2].replace("ConditionalGeneration", "")
    config = {"vocab_size": VOCABULARY, "pad_token_id": PAD, **base, **changes, "architectures": [architecture]}
    config |= {"bos_token_id": 1, "eos_token_id": 2}
    if own.endswith("Classification"):
        config["id2label"] = {"0": "no", "1": "maybe", "2": "yes"}
    return Case(architecture, config, own if head is None else head, dtype, hides_keys, as_read or {})


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_SIZES["max_position_embeddings"] = LONGEST
_BERT = _SIZES | {"model_type": "bert"}
_AFTER_PAD = _SIZES | {"max_position_embeddings": LONGEST + 2, "pad_token_id": 1}
_DISTILBERT = {"model_type": "distilbert", "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48}
_MODERN = _SIZES | {"model_type": "modernbert", "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
_GROUPED = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA = _GROUPED | {"model_type": "llama"}
_QWEN2 = _GROUPED | {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1}
_QWEN3 = _QWEN2 | {"model_type": "qwen3", "head_dim": 16}
_GEMMA = _GROUPED | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 10}
_NOMIC = _SIZES | {"model_type": "nomic_bert"}
_NOMIC_OF_THE_HUB = {
    "model_type": "nomic_bert",
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 2,
    "n_inner": 48,
    "n_positions": 4 * LONGEST,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-3,
    "rotary_emb_base": 200,
    "rotary_emb_fraction": 1.0,
    "rotary_scaling_factor": 2,
    "max_trained_positions": LONGEST,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("prenorm", "causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
}
_T5 = {"model_type": "t5", "d_model": 32, "d_kv": 8, "num_heads": 3, "num_layers": 2, "d_ff": 48}
_DEBERTA = _SIZES | {"model_type": "deberta-v2"}
_V3 = _DEBERTA | {"relative_attention": True, "position_buckets": 8, "max_position_embeddings": 24}
_V3 |= {"pos_att_type": "p2c|c2p", "norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False}

_KINDS = ["sliding_attention", "full_attention"]
_LINEAR = {"rope_type": "linear", "factor": 4.0}
_BY_KIND = {"full_attention": _LINEAR | {"rope_theta": 900.0}, "sliding_attention": {"rope_type": "default"}}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3["original_max_position_embeddings"] = 32
_YARN = {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 24}
_ODD_YARN = _YARN | {"rope_theta": 50.0, "beta_fast": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}

CASES = {
    "bert-masked": _case("BertForMaskedLM", _BERT, hides_keys=True, auto_map={"AutoModel": "own.Model"}),
    "bert-masked-untied": _case("BertForMaskedLM", _BERT, tie_word_embeddings=False, hidden_act="relu"),
    "distilbert-masked": _case("DistilBertForMaskedLM", _DISTILBERT, max_position_embeddings=LONGEST),
    "roberta-masked": _case("RobertaForMaskedLM", _AFTER_PAD, model_type="roberta", hidden_act="relu"),
    "mpnet-masked": _case("MPNetForMaskedLM", _AFTER_PAD, model_type="mpnet"),
    "modernbert": _case(
        "ModernBertModel", _MODERN, num_hidden_layers=4, global_rope_theta=900.0, local_rope_theta=50.0
    ),
    "modernbert-biased": _case(
        "ModernBertForSequenceClassification",
        _MODERN | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
        layer_types=_KINDS,
        rope_parameters=_BY_KIND,
        classifier_activation="silu",
    ),
    "modernbert-mean": _case("ModernBertForSequenceClassification", _MODERN, classifier_pooling="mean"),
    "modernbert-tagger": _case("ModernBertForTokenClassification", _MODERN, dtype="float16"),
    "modernbert-answerer": _case("ModernBertForQuestionAnswering", _MODERN, rope_scaling=_LINEAR),
    "modernbert-masked": _case("ModernBertForMaskedLM", _MODERN, hides_keys=True),
    "llama": _case("LlamaModel", _LLAMA, rope_theta=500.0, rope_scaling=_LLAMA3, head_dim=16),
    "llama-tied": _case("LlamaForCausalLM", _LLAMA, tie_word_embeddings=True, dtype="bfloat16"),
    "llama-bidirectional": _case("LlamaModel", _LLAMA, is_causal=False, auto_map={"AutoModel": "own.Model"}),
    "llama-reranker": _case("LlamaForSequenceClassification", _LLAMA, attention_bias=True, mlp_bias=True),
    "llama-unpadded": _case("LlamaForSequenceClassification", _LLAMA, pad_token_id=None, rope_parameters=_ODD_YARN),
    "llama-tagger": _case("LlamaForTokenClassification", _LLAMA, rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama-answerer": _case("LlamaForQuestionAnswering", _LLAMA, rope_parameters=_LINEAR),
    "qwen2": _case("Qwen2ForCausalLM", _QWEN2, rope_scaling=_YARN, rope_theta=100.0),
    "qwen2-window": _case("Qwen2ForSequenceClassification", _QWEN2, use_sliding_window=True),
    "qwen2-bidirectional": _case("Qwen2Model", _QWEN2, use_sliding_window=True, is_causal=False),
    "qwen3": _case("Qwen3ForCausalLM", _QWEN3, tie_word_embeddings=True, use_sliding_window=True, layer_types=_KINDS),
    "qwen3-reranker": _case("Qwen3ForSequenceClassification", _QWEN3, attention_bias=True, dtype="bfloat16"),
    "gemma3": _case(
        "Gemma3ForCausalLM", _GEMMA, sliding_window_pattern=2, rope_scaling=_LINEAR, final_logit_softcapping=2.0
    ),
    "gemma3-embedder": _case(
        "Gemma3TextModel", _GEMMA, use_bidirectional_attention=True, layer_types=_KINDS, rope_local_base_freq=50.0
    ),
    "gemma3-reranker": _case(
        "Gemma3TextForSequenceClassification", _GEMMA, layer_types=_KINDS, rope_parameters=_BY_KIND
    ),
    "nomic": _case("NomicBertModel", _NOMIC_OF_THE_HUB, as_read=_SIZES | {"layer_norm_eps": 1e-3, "rope_theta": 200}),
    "nomic-reranker": _case("NomicBertForSequenceClassification", _NOMIC, hidden_act="gelu"),
    "nomic-tagger": _case("NomicBertForTokenClassification", _NOMIC, head_dim=8),
    "nomic-masked": _case("NomicBertForMaskedLM", _NOMIC),
    "t5": _case("T5EncoderModel", _T5, relative_attention_num_buckets=12, relative_attention_max_distance=20),
    "t5-whole": _case("T5ForConditionalGeneration", _T5, feed_forward_proj="gated-gelu", hides_keys=True),
    "t5-tagger": _case("T5ForTokenClassification", _T5, feed_forward_proj="gated-silu", dtype="bfloat16"),
    "deberta-v3": _case("DebertaV2ForSequenceClassification", _V3),
    "deberta-v2": _case("DebertaV2Model", _V3, conv_kernel_size=3, conv_act="gelu", dtype="float16"),
    "deberta-unshared": _case(
        "DebertaV2ForTokenClassification",
        _DEBERTA | {"relative_attention": True, "max_relative_positions": 6, "pos_att_type": ["c2p", "p2c"]},
        type_vocab_size=2,
        conv_kernel_size=5,
        conv_groups=2,
    ),
    "deberta-c2p": _case("DebertaV2ForQuestionAnswering", _V3, pos_att_type="c2p", share_att_key=False),
    "deberta-absolute": _case("DebertaV2ForMaskedLM", _DEBERTA, embedding_size=16),
    "deberta-masked": _case("DebertaV2ForMaskedLM", _V3, legacy=False, pos_att_type="p2c"),
}
