"""ONNX files as PyTorch and Keras export them. Part of the child `make_originals`."""

import os
import shutil

import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.nn import functional

from tests.support.originals import EXPORTS

LENGTHS = torch.tensor([7, 4, 5])
MASK = (torch.arange(7) < LENGTHS[:, None]).long()
IDS = torch.arange(5, 26).reshape(3, 7) * MASK


class Call(nn.Module):
    """`function(parts, *inputs)` as a module."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def export(path, exporter, module, inputs, outputs, axes=None):
    """`axes` has the dynamic axes of the inputs that are not [batch, sequence, ...]."""
    axes = {name: (axes or {}).get(name, {0: "batch", 1: "sequence"}) for name in inputs}
    if exporter == "script":
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 14}
    elif exporter == "script17":
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    elif exporter == "fixed":
        options = {"dynamo": False}
    else:
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        options |= {"opset_version": 23} if exporter == "dynamo23" else {}
    torch.onnx.export(
        module.eval(), tuple(inputs.values()), path, input_names=list(inputs), output_names=outputs, **options
    )


def hugging_face(root, path, exporter, name, attention):
    cross = name.endswith("cross")
    kind = transformers.AutoModelForSequenceClassification if cross else transformers.AutoModel
    model = kind.from_pretrained(root / name, attn_implementation=attention)
    inputs = {"input_ids": IDS, "attention_mask": MASK} | ({"token_type_ids": MASK * 0} if name[:4] == "bert" else {})
    outputs = ["logits"] if cross else ["last_hidden_state"] + ["pooler_output"] * (name != "distilbert")

    def run(parts, *given):
        result = parts.model(**dict(zip(inputs, given, strict=True)))
        return tuple(result[output] for output in outputs)

    export(path, exporter, Call(run, model=model), inputs, outputs)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "modules.json", "sentence_bert_config.json"):
        if (root / name / file).exists():
            shutil.copy(root / name / file, path.parent)
    if not cross:
        shutil.copytree(root / name / "1_Pooling", path.parent / "1_Pooling", dirs_exist_ok=True)


def sentence(root, path, exporter, name):
    def run(parts, ids, mask):
        result = parts.model({"input_ids": ids, "attention_mask": mask})
        return result["token_embeddings"], result["sentence_embedding"]

    module = Call(run, model=SentenceTransformer(str(root / name), device="cpu"))
    export(
        path, exporter, module, {"input_ids": IDS, "attention_mask": MASK}, ["token_embeddings", "sentence_embedding"]
    )


def torch_encoder(root, path, exporter, order):
    first = order == "batch"
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=first, norm_first=not first, activation="gelu")
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    for weight in encoder.parameters():  # The layers start as copies, with biases of 0.
        weight.data += torch.randn_like(weight) / 8
    module = Call(lambda parts, x, mask: parts.encoder(x, src_key_padding_mask=mask), encoder=encoder)
    x, axes = (torch.randn(3, 7, 16), {}) if first else (torch.randn(7, 3, 16), {"x": {0: "sequence", 1: "batch"}})
    export(path, exporter, module, {"x": x, "padding": MASK == 0}, ["y"], axes)


def fused(root, path, exporter):
    """One projection that is split, a gated feed-forward layer, and outputs that are joined."""

    def run(parts, ids, mask):
        x = parts.words(ids) + parts.places(torch.arange(ids.shape[1]))
        q, k, v = (part.unflatten(-1, (4, 4)).transpose(1, 2) for part in parts.qkv(x).split(16, -1))
        scores = (q @ k.transpose(-1, -2) / 2).masked_fill(mask[:, None, None] == 0, float("-inf"))
        y = parts.norm(x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        gate, value = parts.gated(y).chunk(2, -1)
        y = torch.cat([functional.silu(gate) * value, functional.gelu(x, approximate="tanh")], -1).tanh()
        mean = (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return y, functional.normalize(torch.cat([mean, y[:, 0]], 1)), parts.head(y[:, 0]).log_softmax(-1)

    parts = {"words": nn.Embedding(50, 16), "places": nn.Embedding(30, 16), "qkv": nn.Linear(16, 48)}
    parts |= {"norm": nn.LayerNorm(16), "gated": nn.Linear(16, 24), "head": nn.Linear(28, 3)}
    export(path, exporter, Call(run, **parts), {"ids": IDS, "mask": MASK}, ["tokens", "pooled", "classes"])


def rotary(root, path, exporter):
    """Interleaved heads, rotary positions, a causal mask made from lengths, and pooling by attention."""

    def run(parts, x, lengths):
        batch, length, _ = x.shape
        places = torch.arange(length)
        real = places < lengths[:, None]
        angles = (places[:, None] * torch.tensor([1.0, 0.1])).repeat(1, 2)
        q, k, v = parts.qkv(x).view(batch, length, 3, 3, 4).permute(3, 0, 2, 1, 4).unbind(0)
        q, k = (y * angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * angles.sin() for y in (q, k))
        visible = real[:, None, None] & (places[:, None] >= places)
        y = functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).reshape(batch, length, 12)
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        weights = parts.weigh(y).squeeze(-1).masked_fill(~real, -1e9).softmax(1)
        return y, torch.einsum("bs,bsd->bd", weights, y), y[torch.arange(batch), lengths - 1]

    module = Call(run, qkv=nn.Linear(8, 36), weigh=nn.Linear(12, 1))
    inputs = {"x": torch.randn(3, 7, 8), "lengths": LENGTHS}
    export(path, exporter, module, inputs, ["tokens", "pooled", "last"], {"lengths": {0: "batch"}})


def keras_encoder(root, path, sizes):
    """Keras makes its mask from the id 0. On PyTorch, its LayerNormalization cannot be exported."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    ids = keras.Input((7 if sizes == "fixed" else None,), dtype="int32", name="ids")
    x = layers.Embedding(50, 16, embeddings_initializer=keras.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    x = layers.UnitNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 8)(x, x)]))
    x = layers.BatchNormalization()(layers.Add()([x, layers.Dense(16)(layers.Dense(24, activation="gelu")(x))]))
    pooled = layers.GlobalAveragePooling1D()(x, mask=keras.ops.not_equal(ids, 0))
    model = keras.Model(ids, [x, layers.Dense(3, activation="softmax")(pooled)])
    model(IDS.int())
    model.export(str(path), format="onnx", verbose=False)


def make(root, name):
    function, *arguments = name.split("_")
    (root / name).mkdir(exist_ok=True)
    torch.manual_seed(0)
    makers = {"hf": hugging_face, "sentence": sentence, "encoder": torch_encoder, "keras": keras_encoder}
    (makers | {"fused": fused, "rotary": rotary})[function](root, root / name / "model.onnx", *arguments)


def exports(root, part):
    for name in EXPORTS[part]:
        make(root, name)
