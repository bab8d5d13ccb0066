"""A board's search among a menu's plans, with real kernels."""

import random

import cpus
import numpy as np
import pytest
import safetensors.numpy
from models import import_path, write_model
from quality import compiled_menu, texts

import ragtune
from ragtune.runtime.chunking import Chunking
from tuner.graph.evaluate import evaluate
from tuner.graph.quality.menu import ModelPlan
from tuner.graph.quality.samples import JudgedBatch, codec_of
from wire.assembly import Assembly, write_assembly
from workers.measuring import Task, planning
from workers.measuring.loaded import load
from workers.measuring.messages import BundleFailure, ModelRequest, PlanRequest
from workers.measuring.whole_model import check_and_time


class Tiny:
    def __init__(self, root, entries, **shape):
        model, self.folder = write_model(root / "model", **shape), root / "pieces"
        self.imported, graph = import_path(model), compiled_menu(model, self.folder, entries)
        for name in ("parameters", "held_out", "searched"):
            (self.folder / name).write_bytes(b"".join((self.folder / one).read_bytes() for one in getattr(graph, name)))
        self.searched, self.held_out = (
            JudgedBatch.from_bytes((self.folder / name).read_bytes()) for name in ("searched", "held_out")
        )
        inputs = self.held_out.first(100)
        probes = {f"input/{name}": values for name, values in inputs.items()} | {"reference": np.uint8([65])}
        probes |= {
            f"output/{name}": each for name, each in evaluate(self.imported.graph, inputs, inputs["offsets"]).items()
        }
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(each) for name, each in probes.items()}, self.folder / "probes"
        )
        self.graph = graph.for_device(cpus.HOST)
        self.menu = self.graph.menu

    def task(self, quality):
        operator = {"kind": "model", "digest": "0" * 64, "texts": "0" * 64, "quality": quality}
        return Task(ragtune.Workload(operator=operator, shapes={"lengths": [9, 24], "batch_size": 8}), cpus.HOST)

    def assembly(self, plan=None):
        graph = self.graph.of_calls(self.menu.calls_of(plan))[0] if plan else self.graph
        return Assembly(graph, [cpus.bundle(kernel) for kernel in graph.kernels])

    def plan(self, quality):
        request = PlanRequest(self.task(quality), write_assembly(self.assembly()), self.folder)
        return planning.plan_model(lambda step: None, request)

    def check(self, plan, quality):
        request = ModelRequest(self.task(quality), (write_assembly(self.assembly(plan)),), self.folder, True, False)
        return check_and_time(lambda step: None, request)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("embedder"), [(text,) for text in texts()], width=128)


def test_no_held_out_text_is_searched_on(embedder):
    searched, held_out = (
        {ids.tobytes() for ids in np.split(batch.inputs["input_ids"], batch.inputs["offsets"][1:-1])}
        for batch in (embedder.searched, embedder.held_out)
    )
    assert len(searched) > 40 and len(held_out) > 40 and searched.isdisjoint(held_out)


def test_any_plan_of_the_menu_computes_the_model(embedder):
    rng, menu, inputs = random.Random(0), embedder.menu, embedder.held_out.inputs
    expected = evaluate(embedder.imported.graph, inputs, inputs["offsets"])
    assert {each.storage for each in menu.structures} == {"float32", "bfloat16"} and len(menu.structures) >= 4
    for structure in menu.structures:
        plan = ModelPlan(structure, tuple(rng.choice(layer.choices) for layer in menu.layers))
        assert menu.plan_from(plan.knobs()) == plan
        model = load(embedder.task(0.9), embedder.assembly(plan), embedder.folder)
        for name, wanted in expected.items():
            assert np.linalg.norm(model(**inputs, output=name) - wanted) < 0.05 * np.linalg.norm(wanted)


def test_the_plan_keeps_the_quality_on_other_texts_and_one_that_misses_fails_its_check(embedder):
    cheapest = ModelPlan(embedder.menu.structures[0], tuple(layer.choices[-1] for layer in embedder.menu.layers))
    loss = 1 - embedder.check(cheapest, 0.5)[0].findings.quality.measured
    found = embedder.plan(quality := 1 - loss / 4)
    plan = embedder.menu.plan_from(found.plan.knobs)
    assert found.quality.measured >= quality and 0.8 < found.quality.top10_overlap <= 1
    assert [layer.precision for layer in found.plan.layers] == [each.precision for each in plan.layers]
    assert embedder.check(plan, quality)[0].findings.quality.measured == pytest.approx(found.quality.measured, abs=1e-9)

    others = codec_of(embedder.imported).samples([(text,) for text in texts(200, seed=1)])
    vectors = load(embedder.task(quality), embedder.assembly(plan), embedder.folder)(
        **others, output="sentence_embedding"
    )
    wanted = evaluate(embedder.imported.graph, others, others["offsets"])["sentence_embedding"]
    assert 1 - (vectors * wanted).sum(1).mean() < 1.1 * (1 - quality) + 1e-7

    missed = embedder.check(cheapest, quality)
    assert isinstance(missed, BundleFailure) and "on the held-out texts is" in missed.failure.detail


def test_an_assembly_brings_its_chunking(embedder):
    assembly, chunking = embedder.assembly(embedder.menu.exact), Chunking(chunk_tokens=96, threads_take="kernels")
    assembly = Assembly(assembly.graph.model_copy(update={"chunking": chunking}), assembly.kernels)
    assert load(embedder.task(0.9), assembly, embedder.folder).sequence.chunking == chunking


@pytest.mark.full
def test_a_reranker_is_judged_by_the_correlation_of_its_scores(tmp_path):
    reranker = Tiny(tmp_path, list(zip(texts(), texts(seed=1), strict=True)), labels=1, width=128)
    found = reranker.plan(0.9999)
    assert (found.quality.metric, found.quality.measured >= 0.9999) == ("correlation", True)
    model = load(reranker.task(0.9999), reranker.assembly(reranker.menu.plan_from(found.plan.knobs)), reranker.folder)
    assert np.corrcoef(model(**reranker.held_out.inputs)[:, 0], reranker.held_out.wanted[:, 0])[0, 1] >= 0.9999


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(text,) for text in texts(20)] * 9, "at least 32 different texts.* tells 20 of these apart: give more"),
        ([("a cat " * 20 + text,) for text in texts()], "tells 1 of these apart"),
    ],
)
def test_too_few_texts_are_refused(tmp_path, entries, message):
    with pytest.raises(ragtune.InputError, match=message):
        compiled_menu(write_model(tmp_path / "model", layers=1), tmp_path / "pieces", entries)
