"""A model's job on an FPGA, with scripted boards."""

import model_jobs as models
import numpy as np
import pytest
import safetensors.numpy
from graphs import encoder

import ragtune
from ragtune.runtime.model_bundle import read_model_manifest
from service import reaper
from tuner.backends.fpga.backend import FpgaBackend
from tuner.backends.fpga.parts import PARTS
from tuner.backends.fpga.space import hardware_knobs
from tuner.graph.compiler import compile_graph
from workers.measuring.simulated_model import first_probes


@pytest.fixture
def stack_urls():
    return {}


def test_the_heaviest_layer_picks_the_one_design_and_a_second_job_reuses_it(rig, tmp_path):
    facts = {"target": PARTS["xc7z020"].target.model_dump(), "generator_version": FpgaBackend.generator_version}
    fpga, model = models.board(rig, "zynq", timing="simulated", cpus=1, **facts), models.upload(rig, layers=1)
    with pytest.raises(ragtune.RequestError, match="zynq is an FPGA, which takes a model whose precision is int8"):
        models.submit(rig, model, devices="zynq")
    calibration = models.calibrate(rig, model, layers=1).digest
    asked = {"precision": "int8", "calibration": calibration, "devices": "zynq"}
    with models.importing_in_process({"layers": 1}):
        job = models.submit(rig, model, 24, **asked)
    assert job.operator.accelerator == "fpga" and "a CPU board for the rest" in job.waiting_for
    cpu = models.board(rig)
    reaper.reap(rig.service)
    rig.work(fpga, cpu)

    assert (job.refresh().state, job.trials_done, job.error) == ("succeeded", 24, None)
    [result], [profile] = job.results, job.kernels()
    assert result.timing == "simulated" and result.speedup > 1 and profile.calibration
    offloaded = [kernel for kernel in profile.kernels if kernel.timing == "simulated"]
    assert sum(kernel.trials_done for kernel in offloaded) == 24 and 2 < len(offloaded) < len(profile.kernels)
    heaviest = max(offloaded, key=lambda kernel: kernel.default_seconds)
    assert [trial.kernel for trial in job.trials()][: heaviest.trials_done] == [heaviest.kernel] * heaviest.trials_done
    manifest = read_model_manifest(job.download(tmp_path / "a.ragtune"))
    designs = [one for kernel in manifest.kernels for one in kernel.libraries if one.target.backend == "fpga"]
    assert [hardware_knobs(one.schedule) for one in designs] == [hardware_knobs(heaviest.schedule)] * len(offloaded)
    assert {kind for kind, _ in cpu.seen} == {"expression"} and {kind for kind, _ in fpga.seen} == {"linear", "model"}

    fpga.seen.clear()
    again = models.tune(rig, fpga, model, 24, **asked)
    assert (again.state, again.results[0].schedule) == ("succeeded", result.schedule)
    assert set(fpga.seen) == {("model", "measure")}
    with pytest.raises(ragtune.RequestError, match="share one design"):
        models.submit(rig, model, fix={f"{heaviest.kernel}.columns": 4}, **asked)
    assert rig.http.get(f"/v1/dashboard/jobs/{job.id}?kernel=0").json()["device_class"] == result.device_class
    export = rig.http.get("/v1/history").content
    rig.http.post("/v1/history", content=export, headers={"Content-Type": "application/x-ndjson"}).raise_for_status()


def test_a_simulator_gets_the_first_probes_that_it_has_time_for():
    steps, offsets = compile_graph(encoder(1)).steps, np.array([0, 1, 4, 44])
    tensors = {"input/offsets": offsets, "input/input_ids": np.arange(44), "reference": np.zeros(5, np.uint8)}
    tensors |= {"output/last_hidden_state": np.ones((44, 32)), "output/sentence_embedding": np.ones((3, 32))}
    for tokens, rows, count in [(43, 4, 2), (44, 44, 3), (0, 1, 1)]:
        kept = safetensors.numpy.load(first_probes(safetensors.numpy.save(tensors), steps, tokens))
        assert [len(kept[name]) for name in tensors] == [count + 1, rows, 5, rows, count]
