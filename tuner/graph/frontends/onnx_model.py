"""The front end for ONNX files."""

from __future__ import annotations

from ragtune.errors import InputError
from tuner.graph.architectures.base import HIDDEN
from tuner.graph.builder import Builder
from tuner.graph.frontends import text_outputs
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.imported import Imported
from tuner.graph.frontends.onnx_file import OnnxReader
from tuner.graph.frontends.sentence import EMBEDDING, Layout, Purpose, encoder_folder, read_layout
from tuner.graph.frontends.text_outputs import LOGITS, Fields
from tuner.graph.frontends.tokenizer import has_tokenizer, read_tokenizer
from tuner.graph.frontends.tokenizer_roles import with_words_and_spans
from tuner.graph.ir import SEGMENTS, TOKENS, Graph
from tuner.graph.padding import pack


def import_onnx(files: Files, name: str) -> Imported:
    """The graph is still padded, but padding removal has been tried on it: a model that it refuses is refused here."""
    builder = Builder()
    outputs = OnnxReader(builder, files, name).outputs
    packing = pack(builder.finish(outputs))
    builder.nodes.popitem()  # The result, which may get one more output.
    packed, folder = packing.graph, encoder_folder(files)

    text = None
    takes_text = "input_ids" in packed.inputs and packed.inputs.keys() <= {"input_ids", "token_type_ids"}
    tokenizer = read_tokenizer(files, folder) if takes_text and has_tokenizer(files, folder) else None
    if tokenizer:
        layout = read_layout(files)
        if fields := _add_text_outputs(builder, files, layout, outputs, packed, packing.longest):
            text = text_outputs.describe_text(files, layout, packing.longest, fields)
            if text.prompt and not text.include_prompt:
                raise _needs_safetensors("pooling that leaves out the default prompt (include_prompt: false)")
            if text.tagging:
                tokenizer = with_words_and_spans(files, folder, tokenizer)
    builder.origin = ""
    convention = packing.convention
    masked_ids = {} if convention.pad_id is None else {convention.tokens[0]: convention.pad_id}
    return Imported(builder.finish(outputs), text, tokenizer if text else None, convention.length, masked_ids)


def _add_text_outputs(
    builder: Builder, files: Files, layout: Layout, outputs: dict[str, str], packed: Graph, longest: int
) -> Fields:
    """Adds to `outputs` what the file leaves to sentence-transformers. Gives no fields if no output answers a text."""
    types = {name: packed.tensor_type(value) for name, value in packed.output_values().items()}
    rows = {name: kind.rows for name, kind in types.items() if len(kind.sizes) == 1}

    def unpadded(name: str) -> str:
        return builder.add("unpadded", outputs[name], type=types[name])

    if layout.purpose is Purpose.SPARSE and rows.get(LOGITS) == TOKENS:
        sparse, fields = text_outputs.add_sparse(builder, files, layout, unpadded(LOGITS))
        outputs |= sparse
        return fields
    if layout.is_listed and layout.purpose not in (Purpose.NONE, Purpose.POOLED):
        raise _needs_safetensors(f"a model that gives {layout.purpose.value}")
    if rows.get(LOGITS) == SEGMENTS:
        return text_outputs.classifier_fields(layout, types[LOGITS].sizes[0])
    fields = {}
    hidden = next((name for name in (HIDDEN, "token_embeddings") if rows.get(name) == TOKENS), None)
    if rows.get(EMBEDDING) == SEGMENTS:
        fields = text_outputs.embedding_fields(files, layout)
    elif hidden and EMBEDDING not in outputs:
        pooled, fields = text_outputs.add_pooled(builder, files, layout, unpadded(hidden), longest, may_add_input=False)
        outputs |= pooled
    if rows.get(LOGITS) == TOKENS and layout.network.head == "TokenClassification":
        fields |= text_outputs.tagger_fields(files, layout, types[LOGITS].sizes[0])
    return fields


def _needs_safetensors(what: str) -> InputError:
    return InputError(f"{what} is not supported in this ONNX export: name the model's folder with its safetensors")
