import json
from dataclasses import replace

import numpy as np
import pytest
from fpgas import SMALL, arguments, build, error_of, hardware_cache, linear  # noqa: F401

import ragtune
from measure.plan import sample_of
from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.executors.fpga.image import FpgaImage
from tuner.backends.fpga.backend import FpgaBackend
from tuner.backends.fpga.space import hardware_knobs
from workers.devices import device_asked_for
from workers.devices.fpga.batches import batches_of
from workers.devices.fpga.runner import SimulatedRunner
from workers.measuring.messages import Limits, PaddingRequest, RunRequest, Task
from workers.options import Options

LAYER = linear(64, 96, bias=True, activation="gelu")


def workload_of(operator, batch_size=6):
    return Workload.parse(
        {"operator": operator.canonical(), "shapes": {"batch_size": batch_size, "lengths": [3, 9, 20]}}
    )


def run(bundles, purpose):
    request = RunRequest(Task(workload_of(LAYER), SMALL), tuple(bundles), purpose, Limits(), 1 << 30)
    return SimulatedRunner(lambda step: None)(request)


@pytest.mark.full
def test_a_small_design_is_tuned_end_to_end(cli):
    held = hardware_knobs(FpgaBackend().space(LAYER, SMALL, 1).default)
    options = ["--backend", "fpga:xc7z010", "--trials", 5, *(f"--fix={name}={value}" for name, value in held.items())]
    out = cli.run("tune", cli.write("w.json", workload_of(LAYER).to_json()), *options, "--out", "k.ragtune").stdout
    assert "Tuned after 5 trials" in out and "38 DSPs" in out and "100 MHz (assumed)" in out
    assert all("simulated" in line for line in out.splitlines() if "a batch" in line)

    kernel, arrays = ragtune.load(cli.folder / "k.ragtune"), arguments(LAYER, [11, 0, 50])
    assert error_of(LAYER, arrays, kernel(**arrays)) < 0.03
    recorded = kernel.library.provenance
    assert recorded["timing"] == "simulated" and recorded["seconds"] <= recorded["default_seconds"]

    cli.run("export", "k.ragtune", "--source", "rtl")
    folder = cli.folder / "rtl" / SMALL.device_class
    assert "m_axi_araddr" in (folder / "accelerator.v").read_text()
    assert json.loads((folder / "design.json").read_text())["hardware"]["architecture"] == "array"


def test_a_time_is_cycles_over_the_clock():
    bundles = [build(LAYER), build(LAYER, overlap=False, tile_rows=4)]
    (batch,) = batches_of(workload_of(LAYER), True)
    control, slower = run(bundles, "final")
    kernel = ragtune.load(bundles[1])
    kernel(**arguments(LAYER, batch.lengths))
    assert slower.seconds == pytest.approx(kernel.cycles / 100e6)
    request = PaddingRequest(Task(workload_of(LAYER), SMALL), bundles[1], slower, Limits(), 1 << 30)
    kernel(**arguments(LAYER, [batch.lengths.max()] * batch.size))
    assert SimulatedRunner(lambda step: None).padding(request) * slower.seconds == pytest.approx(kernel.cycles / 100e6)
    assert control.relative == 1 < slower.relative and 0 < slower.error < 0.03


def test_a_candidate_that_differs_from_the_integer_reference_is_blamed():
    bundle = read_bundle(build(LAYER))
    (library,) = bundle.manifest.libraries
    image = FpgaImage.from_bytes(bundle.binaries[library.digest])
    tiling = image.design.tiling.model_copy(
        update={"weight_slots": 3, "columns": 16, "input_slots": 9, "rows": 256, "pack": False}
    )
    binary = replace(image, design=image.design.model_copy(update={"tiling": tiling})).to_bytes()  # Its slots overlap.
    manifest = bundle.manifest.model_copy(
        update={"libraries": (library.model_copy(update={"digest": digest_of(binary)}),)}
    )
    blame = run([build(LAYER), write_bundle(Bundle(manifest, {digest_of(binary): binary}))], "trial")
    assert (blame.bundle, blame.failure.status) == (1, "wrong_result") and "integer reference" in blame.failure.detail


def test_the_search_samples_tokens_and_too_much_is_refused():
    heavy = linear(384, 1536)
    (sample,), (whole,) = (batches_of(workload_of(heavy, 256), each) for each in (False, True))
    assert sample.lengths.sum() < whole.lengths.sum() / 5
    assert sample.lengths.sum() * sample.stands_for == pytest.approx(whole.lengths.sum())
    assert sample_of(np.array([0, 9000, 0]), 50).tolist() == [0, 50, 0]
    with pytest.raises(InputError, match="use smaller batches"):
        batches_of(workload_of(linear(4096, 4096), 1024), True)


def test_a_worker_names_its_part_and_says_that_it_is_simulated():
    def device(*words):
        options = Options.parse(["--server=none", *words])
        return device_asked_for(options).probe(options)

    assert (device("--backend=fpga").target.device_class, device("--backend=fpga").timing) == (
        "simulated-fpga-xc7z020",
        "simulated",
    )
    assert device("--backend=fpga", "--part=xc7z010").target == SMALL
    with pytest.raises(InputError, match="no part 'xc2064': the choices are xc7z020"):
        device("--backend=fpga", "--part=xc2064")
    with pytest.raises(InputError, match="--part is for the fpga back end, not for cpu"):
        device("--part=xc7z010")
