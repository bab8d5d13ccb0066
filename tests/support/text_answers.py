"""Tiny models for each method that takes text, and what the original libraries answer for them.

PyTorch must not share a process with TVM, so `make_text_answers.py` runs as a child, once for the whole test session.
"""

import json

TEXTS = [
    "The cat sat.",
    "",
    "  Spaces around, and UPPER case!  ",
    "Café 東京 🙂 [SEP] <pad> x",
    "a long text that is cut off " * 30,
    "a",
]
QUERY = "the cat?"
SENTENCES = [
    "My name is Wolfgang Amadeus Schmidt, and I live in São Paulo.",
    "Hugging Face Inc. opened an office in New York's Brooklyn 🙂, said 東京 University.",
    "What a dull, lifeless film.",
    "A warm and funny story that I would gladly see again.",
    "",
]
PAIRS = [(QUERY, text) for text in TEXTS]
EMBED_OPTIONS = [
    {},
    {"prompt": "a cat: "},
    {"prompt": ""},
    {"prompt_name": "query"},
    {"dimensions": 5},
    {"prompt_name": "document", "dimensions": 7, "normalize": True},
]
REAL = {
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ner": "dslim/bert-base-NER",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def answers(folder, name):
    return json.loads((folder / f"{name}.json").read_text())
