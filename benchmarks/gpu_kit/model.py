"""`ragtune model` on a BERT with random weights: FOLDER CONFIG_JSON [its options]."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import torch
import transformers


def main(folder: str, config: str, *options: str) -> None:
    if not Path(folder).exists():
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(**json.loads(config)), add_pooling_layer=False).save_pretrained(
            folder
        )
    os.execv(sys.executable, [sys.executable, "-P", "-m", "ragtune", "model", folder, *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
