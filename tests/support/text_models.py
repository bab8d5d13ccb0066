"""Tiny models with a head for each method that takes text, written without PyTorch, and a quick way to run them."""

import numpy as np
from graphs import model_bundle
from models import VOCABULARY, edit_json, import_path, write_model, write_modules
from safetensors.numpy import load_file, save_file

from ragtune.runtime.text_methods import TextMethods
from ragtune.runtime.text_settings import Text
from tuner.graph.evaluate import evaluate
from tuner.graph.passes import run_passes


class Interpreted(TextMethods):
    """The imported graph in NumPy, which spares most cases the compiler's seconds."""

    def __init__(self, imported):
        super().__init__(Text.model_validate(imported.text.to_json()), imported.tokenizer)
        self.graph = run_passes(imported.graph, until="remove_padding")
        self.inputs, self.outputs = tuple(self.graph.inputs), self.graph.outputs

    def _compute(self, arguments, output):
        return evaluate(self.graph, arguments, arguments["offsets"], floats=np.float32)[output]


def _add_weights(folder, shapes):
    random, path = np.random.default_rng(0), folder / "model.safetensors"
    save_file(load_file(path) | {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}, path)


def write_splade(folder):
    write_model(folder, head="ForMaskedLM", layers=1)
    shapes = {"dense.weight": (32, 32), "dense.bias": 32, "LayerNorm.weight": 32, "LayerNorm.bias": 32}
    shapes = {f"cls.predictions.transform.{name}": shape for name, shape in shapes.items()}
    _add_weights(folder, shapes | {"cls.predictions.bias": VOCABULARY})
    write_modules(folder, ("SpladePooling", {}))
    edit_json(folder / "sentence_bert_config.json", transformer_task="fill-mask")
    return folder


def write_colbert(folder):
    """As Stanford's code saves one."""
    write_model(folder, head="ForPreTraining", layers=1)
    _add_weights(folder, {"linear.weight": (16, 32)})
    edit_json(folder / "config.json", architectures=["HF_ColBERT"])
    return folder


def write_bundles(folder):
    """Those that docs/text.md leaves to its reader."""
    for model in (
        write_model(folder / "reranker", labels=1, layers=1),
        write_model(folder / "sentiment", labels=2, layers=1),
        write_model(folder / "ner", labels=3, head="ForTokenClassification", layers=1),
        write_splade(folder / "splade"),
        write_colbert(folder / "colbert"),
    ):
        imported = import_path(model)
        bundle = model_bundle(imported.graph, "float32", imported.text, imported.tokenizer)
        model.with_suffix(".ragtune").write_bytes(bundle)
