"""A child that writes each of `families.CASES` as a folder, with transformers' outputs beside it."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support.families import ASKED, CASES, LENGTHS, PAD, VOCABULARY
from tuner.graph import original_transformers


def write(folder, name, case):
    """Weights large enough that attention is sharp, and norms and biases that are not 1 and 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(case.config | case.as_read))
    model = getattr(transformers, case.architecture)(config)
    with torch.no_grad():
        for key, values in model.named_parameters():
            if values.dim() == 1:
                values.add_(0.2 * torch.randn_like(values))
            elif "embed" in key or "relative_attention_bias" in key:
                values.normal_(0, 0.5)
            else:
                values.normal_(0, values[0].numel() ** -0.5)
    model.to(getattr(torch, case.dtype)).save_pretrained(folder)
    if name == "nomic-tagger":  # save_pretrained goes back to its authors' names.
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(case.config))
    kind = transformers.T5EncoderModel if case.architecture == "T5ForConditionalGeneration" else type(model)
    return kind.from_pretrained(folder, dtype=torch.float32, **({"config": config} if case.as_read else {})).eval()


def sequences(model, case):
    random = np.random.default_rng(0)
    for length in LENGTHS:
        inputs = {"input_ids": random.integers(PAD + 1, VOCABULARY, length)}
        if length in (2, 9):  # A classifier of a decoder passes over these.
            inputs["input_ids"][-2:] = inputs["input_ids"][0] = PAD
        if getattr(model.config, "type_vocab_size", 0):
            inputs["token_type_ids"] = (np.arange(length) > length // 2).astype(np.int64)
        if case.hides_keys:
            inputs["hidden_keys"] = (np.arange(length) % 3 == 2).astype(np.int64)
        yield inputs


def outputs(model, case, inputs):
    """Of one sequence, without padding."""
    batch = {name: torch.from_numpy(values)[None] for name, values in inputs.items()}
    batch["attention_mask"] = 1 - batch.pop("hidden_keys", torch.zeros_like(batch["input_ids"]))
    with torch.no_grad():
        result = model(**batch)
        found = {"last_hidden_state": model.base_model(**batch)[0][0]}
    for name in {"logits", "start_logits", "end_logits"} & result.keys():
        found[name] = result[name] if case.head == "SequenceClassification" else result[name][0]
    if case.head == "CausalLM":
        found["logits"] = found["logits"][:, ASKED]
    return found


def main(root):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name, case in CASES.items():
        model = write(root / name, name, case)
        given = list(sequences(model, case))
        results = [outputs(model, case, each) for each in given]
        inputs = {key: np.concatenate([each[key] for each in given]) for key in given[0]}
        inputs["offsets"] = np.cumsum([0, *LENGTHS])
        expected = {key: np.concatenate([each[key] for each in results]) for key in results[0]}
        np.savez(root / f"{name}.npz", **{f"in.{key}": values for key, values in inputs.items()}, **expected)
        # What the check of an import would take for the original.
        np.savez(root / name / "inputs.npz", **inputs)
        original_transformers.run(root / name, case.config["model_type"], case.head.replace("CausalLM", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
