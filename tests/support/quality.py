"""Made-up texts, and a tiny model compiled for a quality on them."""

import json
import random

from models import upload_of

from ragtune.calibration import Samples
from service.models.importer import compile_upload
from service.models.variants import variant_name


def texts(count=96, seed=0):
    rng = random.Random(seed)
    words = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "up", "hill", "sun", "is", "hot", "we", "go"]
    return [" ".join(rng.choices(words, k=rng.randint(3, 9))) for _ in range(count)]


def compiled_menu(model, folder, entries):
    """Its `ModelGraph`. The folder then has the pieces."""
    folder.mkdir()
    samples = Samples(tuple(entries))
    operator = {"precision": "float32", "texts": samples.digest, "quality": 0.5}
    upload_of(model, folder).rename(folder / "upload")
    (folder / "samples").write_text(json.dumps(samples.texts))
    (folder / "variant.json").write_text(json.dumps(operator))
    return compile_upload(folder).graphs[variant_name(operator)]
