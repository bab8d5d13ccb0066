"""The front end for Hugging Face folders."""

from __future__ import annotations

from tuner.graph.architectures.base import HIDDEN, width_of
from tuner.graph.architectures.config import NetworkConfig
from tuner.graph.builder import Builder
from tuner.graph.frontends import sentence
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.imported import Imported
from tuner.graph.frontends.network import open_network
from tuner.graph.frontends.tokenizer import read_tokenizer

_HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")


def head_of(files: Files, config: NetworkConfig) -> str:
    """The head that is imported, or "". Under sentence-transformers' pooling, the encoder is used bare."""
    return config.head if config.head in _HEADS and not sentence.has_pooling(files) else ""


def import_huggingface(files: Files) -> Imported:
    folder = sentence.encoder_folder(files)
    builder = Builder()
    network = open_network(builder, files, folder)
    head = head_of(files, network.config)
    outputs = network.outputs(head=head)
    if head == "SequenceClassification":
        labels = width_of(builder, outputs["logits"])
        text = sentence.describe_text(files, network.longest, embedding=None, score="logits", labels=labels)
    else:
        outputs[sentence.EMBEDDING] = sentence.add_embedding(builder, files, outputs[HIDDEN], network.longest)
        text = sentence.describe_text(files, network.longest, embedding=sentence.EMBEDDING, score=None)
    builder.origin = ""
    tokenizer = read_tokenizer(files, folder)
    return Imported(builder.finish(outputs), text if tokenizer else None, tokenizer)
