"""Tokens beside those of transformers, for tokenizers whose files say other things than their classes do."""

import json
import shutil
import string
import subprocess
import sys
from dataclasses import replace

import pytest
from models import edit_json, upload_of, write_json, write_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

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
    "ends in the settings": ({"post_processor": None}, {"add_bos_token": True, "add_eos_token": True}, {}),
    "legacy": ({}, {"legacy": True, "do_lower_case": True, "split_by_punct": True, "extra_ids": 2}, {}),
    "a class in config.json": ({"normalizer": CASED}, None, {"config.json": GENERIC}),
}
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet")
# The model's type, the class that its files name, and the kind of its vocabulary.
LATER_FAMILIES = [
    ("modernbert", "BertTokenizer", "bytes"),
    ("llama", "GPT2Tokenizer", "bytes"),
    ("llama", "LlamaTokenizerFast", "bytes"),
    ("llama", "LlamaTokenizer", "pairs"),
    ("qwen2", "LlamaTokenizer", "bytes"),
    ("qwen3", "Qwen2Tokenizer", "bytes"),
    ("gemma3_text", "GemmaTokenizer", "pairs"),
    ("t5", "T5Tokenizer", "unigrams"),
    ("deberta-v2", "DebertaV2Tokenizer", "unigrams"),
]
REAL = (
    *("FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "google-bert/bert-base-cased", "dslim/bert-base-NER"),
    *("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    *("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "intfloat/e5-small-v2"),
    *("answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"),
)
CHILD = """
import json, pathlib, sys
from tuner.graph.original_transformers import tokenise
for folder in pathlib.Path(sys.argv[1]).iterdir():
    (folder / "tokens.json").write_text(json.dumps(tokenise(folder)))
"""


def differences(compared, root):
    """`compared` are files by name. One child serves them all."""
    root.mkdir()
    ours = {name: tokenizer.read_tokenizer(files, "") for name, files in compared.items()}
    for at, (name, files) in enumerate(compared.items()):
        assert token_check.prepare(files, ours[name], root / str(at))
    subprocess.run([sys.executable, "-P", "-c", CHILD, root], check=True)
    found = {}
    for at, name in enumerate(compared):
        try:
            found[name] = token_check.compare(ours[name], root / str(at))
        except InputError as error:
            found[name] = str(error)
    return [f"{name}: {fault}" for name, fault in found.items() if fault]


def write_tokenizer(folder, model_type, class_name, kind):
    special = ["<pad>", "</s>", "<unk>", "<s>", "<mask>", "[UNK]", "[CLS]", "[SEP]"]
    if kind == "unigrams":
        pieces = [(token, -1.0) for token in ("▁", "▁the", "▁a", "▁b", "a-", "é", *string.ascii_letters)]
        saved = Tokenizer(models.Unigram([(token, 0.0) for token in special] + pieces, unk_id=2))
    else:
        space = "Ġ" if kind == "bytes" else "▁"
        merges = [("t", "h"), ("th", "e"), (space, "a"), (space, space), ("1", "4"), ("'", "t"), ("-", "b")]
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        if kind == "pairs":
            letters = [*(f"<0x{byte:02X}>" for byte in range(240)), space, *string.ascii_letters, *"14'-"]
        tokens = [*special, *letters, *map("".join, merges)]
        saved = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    if kind == "bytes":
        saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    saved.add_special_tokens(special)
    framing = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 3)])
    saved.post_processor = processors.Sequence([processors.ByteLevel(), framing]) if kind == "bytes" else framing
    folder.mkdir()
    saved.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": class_name})
    return folder


def variants(saved, changes):
    found = {}
    for name in changes:
        in_file, in_settings, others = CHANGES[name]
        folder = shutil.copytree(saved, saved.with_name(f"{saved.name}, {name}"))
        edit_json(folder / "tokenizer.json", **in_file)
        edit_json(folder / "tokenizer_config.json", **in_settings or {})
        if in_settings is None:
            (folder / "tokenizer_config.json").unlink()
        for file, settings in others.items():
            edit_json(folder / file, **settings)
        found[folder.name] = in_folder(folder)
    return found


def later_variants(root, changes):
    found = {}
    for family in LATER_FAMILIES:
        found |= variants(write_tokenizer(root / " ".join(family), *family), changes)
    return found


def test_odd_files_are_tokenised_as_transformers_does(tmp_path):
    found = later_variants(tmp_path, ["as saved", "no settings", "legacy"])
    for family in FAMILIES:
        saved = write_model(tmp_path / family, family.replace("camembert", "xlm-roberta"), layers=1)
        if family == "camembert":
            edit_json(saved / "config.json", model_type=family)
            edit_json(saved / "tokenizer_config.json", tokenizer_class="CamembertTokenizerFast")
        found |= variants(saved, CHANGES)
    older = write_tokenizer(tmp_path / "only a vocabulary", "qwen3", "Qwen2Tokenizer", "bytes")
    Tokenizer.from_file(str(older / "tokenizer.json")).model.save(str(older))
    (older / "tokenizer.json").unlink()
    edit_json(older / "tokenizer_config.json", add_bos_token=True, add_eos_token=True, bos_token="<s>")
    faults = differences(found | {older.name: in_folder(older)}, tmp_path / "compared")
    assert not faults, "\n".join(faults)


@pytest.mark.full
def test_odd_files_of_the_later_families_are_too(tmp_path):
    faults = differences(later_variants(tmp_path, CHANGES), tmp_path / "compared")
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
