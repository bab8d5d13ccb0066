"""Tokens beside those of transformers, for tokenizers whose files say other things than their classes do."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from models import edit_json, upload_of, write_json, write_model

from ragtune.errors import InputError
from tuner.graph import token_check
from tuner.graph.check import make_probes
from tuner.graph.frontends import import_model, tokenizer
from tuner.graph.frontends.files import in_folder
from tuner.graph.frontends.hub import on_hub

METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
CASED = {
    "type": "BertNormalizer",
    "clean_text": False,
    "handle_chinese_chars": False,
    "strip_accents": False,
    "lowercase": False,
}
STRIPPING = {"content": "<mask>", "lstrip": True, "rstrip": True, "normalized": True, "single_word": False}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
LEFT = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}

# Changes to tokenizer.json, to tokenizer_config.json (None removes it), and other files. Each is tried on every family.
CHANGES = {
    "as saved": ({}, {}, {}),
    "only Metaspace": ({"pre_tokenizer": METASPACE}, {}, {}),
    "another normalizer": ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, CASED]}}, {}, {}),
    "no settings": ({"normalizer": CASED, "post_processor": None}, None, {}),
    "cased": ({}, {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}, {}),
    "a prefix space": ({}, {"add_prefix_space": True}, {}),
    "no prefix space": ({}, {"add_prefix_space": False}, {}),
    "no added tokens": ({"added_tokens": []}, {}, {}),
    "cut on the left": ({"truncation": LEFT}, {}, {}),
    "cut on the right": ({"truncation": LEFT}, {"truncation_side": "right"}, {}),
    "special tokens split": ({}, {"split_special_tokens": True}, {}),
    "token types": ({}, {"model_input_names": ["input_ids", "token_type_ids"]}, {}),
    "no token types": ({}, {"model_input_names": ["input_ids"]}, {}),
    "tokens in the settings": ({}, {"added_tokens_decoder": {"900": {"content": "Ferry"}, "4": STRIPPING}}, {}),
    "more special tokens": ({}, {"additional_special_tokens": ["<q>", "<d>"], "image_token": "<img>"}, {}),
    "older files": (
        {"added_tokens": []},
        {},
        {
            "special_tokens_map.json": {"mask_token": STRIPPING, "additional_special_tokens": ["<q>"]},
            "added_tokens.json": {"<q>": 901, "Ferry": 900},
        },
    ),
    "generic": ({"normalizer": CASED}, GENERIC | {"do_lower_case": True, "add_prefix_space": True}, {}),
    "generic and bare": ({"post_processor": None}, GENERIC | {"pad_token": "<filler>"}, {}),
    "a class in config.json": ({"normalizer": CASED}, None, {"config.json": GENERIC}),
}
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet")
REAL = (
    *("FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "google-bert/bert-base-cased", "dslim/bert-base-NER"),
    *("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    *("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "intfloat/e5-small-v2"),
)
CHILD = """
import json, pathlib, sys
from tuner.graph.original_transformers import tokenise
for folder in pathlib.Path(sys.argv[1]).iterdir():
    (folder / "tokens.json").write_text(json.dumps(tokenise(folder)))
"""


def differences(models, root):
    """`models` are files by name. One child serves them all."""
    root.mkdir()
    ours = {name: tokenizer.read_tokenizer(files, "") for name, files in models.items()}
    for at, (name, files) in enumerate(models.items()):
        assert token_check.prepare(files, ours[name], root / str(at))
    subprocess.run([sys.executable, "-P", "-c", CHILD, root], check=True)
    found = {}
    for at, name in enumerate(models):
        try:
            found[name] = token_check.compare(ours[name], root / str(at))
        except InputError as error:
            found[name] = str(error)
    return [f"{name}: {fault}" for name, fault in found.items() if fault]


def test_odd_files_are_tokenised_as_transformers_does(tmp_path):
    models = {}
    for family in FAMILIES:
        saved = write_model(tmp_path / family, family.replace("camembert", "xlm-roberta"), layers=1)
        if family == "camembert":
            edit_json(saved / "config.json", model_type=family)
            edit_json(saved / "tokenizer_config.json", tokenizer_class="CamembertTokenizerFast")
        for name, (in_file, in_settings, others) in CHANGES.items():
            folder = shutil.copytree(saved, tmp_path / f"{family}, {name}")
            edit_json(folder / "tokenizer.json", **in_file)
            edit_json(folder / "tokenizer_config.json", **in_settings or {})
            if in_settings is None:
                (folder / "tokenizer_config.json").unlink()
            for file, changes in others.items():
                edit_json(folder / file, **changes)
            models[folder.name] = in_folder(folder)
    faults = differences(models, tmp_path / "compared")
    assert not faults, "\n".join(faults)


@pytest.mark.full
def test_published_tokenizers_are_tokenised_as_transformers_does(tmp_path):
    faults = differences({name: on_hub(name) for name in REAL}, tmp_path / "compared")
    assert not faults, "\n".join(faults)


def test_an_import_refuses_tokens_that_differ(tmp_path):
    folder = write_model(tmp_path / "model", "xlm-roberta", layers=1)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    imported = import_model(upload := upload_of(folder, tmp_path))
    as_in_the_file = json.dumps(json.loads(imported.tokenizer) | {"pre_tokenizer": METASPACE}).encode()
    with pytest.raises(InputError, match=r"otherwise than by transformers' XLMRobertaTokenizer: ' ' gives"):
        make_probes(upload, replace(imported, tokenizer=as_in_the_file))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": 1}}, "not as transformers saves them"),
        ("tokenizer_config.json", {"cls_token": "<absent>"}, "lacks the token <absent>"),
        ("special_tokens_map.json", [], "special_tokens_map.json is wrong"),
        ("tokenizer.json", {"model": {}}, "not as transformers saves them"),
    ],
)
def test_faulty_files_are_refused(tmp_path, file, content, message):
    write_json(write_model(tmp_path) / file, content)
    with pytest.raises(InputError, match=message):
        tokenizer.read_tokenizer(in_folder(tmp_path), "")
