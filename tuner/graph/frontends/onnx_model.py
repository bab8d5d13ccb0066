"""The front end for ONNX files."""

from __future__ import annotations

from tuner.graph.architectures.base import HIDDEN
from tuner.graph.builder import Builder
from tuner.graph.frontends import sentence
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.imported import Imported
from tuner.graph.frontends.onnx_file import OnnxReader
from tuner.graph.frontends.tokenizer import has_tokenizer, read_tokenizer
from tuner.graph.ir import SEGMENTS, TOKENS
from tuner.graph.padding import pack


def import_onnx(files: Files, name: str) -> Imported:
    """The graph is still padded, but padding removal has been tried on it: a model that it refuses is refused here."""
    builder = Builder()
    outputs = OnnxReader(builder, files, name).outputs
    packing = pack(builder.finish(outputs))
    builder.nodes.popitem()  # The result, which may get one more output.
    packed, folder = packing.graph, sentence.encoder_folder(files)
    types = {name: packed.tensor_type(value) for name, value in packed.output_values().items()}
    rows = {name: kind.rows for name, kind in types.items() if len(kind.sizes) == 1}
    hidden = next((name for name in (HIDDEN, "token_embeddings") if rows.get(name) == TOKENS), None)
    to_pool = None if sentence.EMBEDDING in outputs else hidden

    text = None
    takes_text = "input_ids" in packed.inputs and packed.inputs.keys() <= {"input_ids", "token_type_ids"}
    tokenizer = read_tokenizer(files, folder) if takes_text and has_tokenizer(files, folder) else None
    if tokenizer and rows.get("logits") == SEGMENTS:
        labels = types["logits"].sizes[0]
        text = sentence.describe_text(files, packing.longest, embedding=None, score="logits", labels=labels)
    elif tokenizer and (to_pool or rows.get(sentence.EMBEDDING) == SEGMENTS):
        if to_pool:
            tokens = builder.add("unpadded", outputs[to_pool], type=types[to_pool])
            outputs[sentence.EMBEDDING] = sentence.add_embedding(builder, files, tokens, packing.longest)
        text = sentence.describe_text(files, packing.longest, embedding=sentence.EMBEDDING, score=None)
    builder.origin = ""
    convention = packing.convention
    masked_ids = {} if convention.pad_id is None else {convention.tokens[0]: convention.pad_id}
    return Imported(builder.finish(outputs), text, tokenizer if text else None, convention.length, masked_ids)
