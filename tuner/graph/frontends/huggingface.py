"""The front end for Hugging Face folders."""

from __future__ import annotations

from typing import Any

from ragtune.runtime.text_settings import HIDDEN_KEYS
from tuner.graph.architectures.base import HIDDEN, IDS, Network, width_of
from tuner.graph.architectures.config import CLASSIFIERS, NetworkConfig
from tuner.graph.builder import Builder
from tuner.graph.frontends import colbert, text_outputs
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.imported import Imported
from tuner.graph.frontends.network import open_network
from tuner.graph.frontends.sentence import Layout, Purpose, read_layout
from tuner.graph.frontends.sentence_modules import add_logit_score
from tuner.graph.frontends.text_outputs import LOGITS, Fields
from tuner.graph.frontends.tokenizer import read_tokenizer
from tuner.graph.frontends.tokenizer_roles import with_words_and_spans


def head_of(files: Files, config: NetworkConfig) -> str:
    """The head that is imported, or "". Under sentence-transformers' modules, only SPLADE's network has one."""
    purpose = read_layout(files).purpose
    if purpose is Purpose.SPARSE:
        return "MaskedLM"
    return config.head if config.head in CLASSIFIERS and purpose is Purpose.NONE else ""


def import_huggingface(files: Files) -> Imported:
    layout, builder = read_layout(files), Builder()
    network = open_network(builder, files, layout.folder)
    tokenizer = read_tokenizer(files, layout.folder)
    outputs, fields = _outputs(network, files, layout)
    builder.origin = ""
    graph = builder.finish(outputs)
    if tokenizer is None:
        return Imported(graph)
    text = text_outputs.describe_text(files, layout, network.longest, fields)
    return Imported(graph, text, with_words_and_spans(files, layout.folder, tokenizer) if text.tagging else tokenizer)


def _outputs(network: Network[Any], files: Files, layout: Layout) -> tuple[dict[str, str], Fields]:
    """The model's outputs, the default first, and the fields of `Text` that say how to read them."""
    builder = network.builder
    if layout.purpose is Purpose.TOKENS:
        return _late_interaction(network, files, layout)
    head = head_of(files, network.config)
    outputs = network.outputs(head=head)
    if layout.purpose is Purpose.SPARSE:
        sparse, fields = text_outputs.add_sparse(builder, files, layout, outputs.pop(LOGITS))
        return sparse | outputs, fields
    if layout.purpose is Purpose.LOGIT_SCORE:
        score = add_logit_score(network, files, layout, outputs[HIDDEN])
        return {LOGITS: score} | outputs, text_outputs.ranking_fields(layout, 1)
    if head == "SequenceClassification":
        return outputs, text_outputs.classifier_fields(layout, width_of(builder, outputs[LOGITS]))
    pooled, fields = text_outputs.add_pooled(
        builder, files, layout, outputs[HIDDEN], network.longest, may_add_input=True
    )
    if head == "TokenClassification":
        fields |= text_outputs.tagger_fields(files, layout, width_of(builder, outputs[LOGITS]))
    return (pooled | outputs if LOGITS in pooled else outputs | pooled), fields


def _late_interaction(network: Network[Any], files: Files, layout: Layout) -> tuple[dict[str, str], Fields]:
    builder, settings, keys = network.builder, colbert.read_colbert(files, layout), None
    if settings.hides_keys:
        builder.input("input_ids", IDS)  # It stays the first of the model's arguments.
        keys = builder.add("zeros_unless_given", builder.input(HIDDEN_KEYS, IDS))
    outputs = network.outputs(head="", keys=keys)
    vectors = colbert.add_token_vectors(network, files, layout, outputs[HIDDEN])
    fields = colbert.text_settings(files, layout, settings, network.longest)
    return {colbert.TOKEN_EMBEDDINGS: vectors} | outputs, fields
