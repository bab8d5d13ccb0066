"""Faulty GPU kernels, through the measurer."""

import dataclasses
import re

import pytest
from cpus import operator
from gpus import DEVICES, bundle, image_of, target

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.executors.gpu.plan import GpuImage
from tuner.trial import Measurement
from workers import candidates
from workers.measuring import Measurer, Task

OPERATOR = operator("segment_reduce", features=8)
WORKLOAD = Workload.parse({"operator": OPERATOR.canonical(), "shapes": {"batch_size": 2, "lengths": [3, 20]}})


def rewritten(built, old, new):
    opened = read_bundle(built)
    (library,) = opened.manifest.libraries
    image = GpuImage.from_bytes(opened.binaries[library.digest])
    assert old in image.source
    binary = dataclasses.replace(image, source=image.source.replace(old, new)).to_bytes()
    libraries = (library.model_copy(update={"digest": digest_of(binary)}),)
    return write_bundle(
        Bundle(opened.manifest.model_copy(update={"libraries": libraries}), {digest_of(binary): binary})
    )


@pytest.mark.full
def test_a_cuda_kernel_that_writes_to_a_weight_on_the_device_is_caught():
    op = operator("linear", in_features=16, out_features=16)
    workload = Workload(operator=op, shapes={"batch_size": 2, "lengths": [3, 20]})
    good, task = bundle(op, "cuda"), Task(workload, target("cuda"), device=DEVICES["cuda"])
    (launch,), source = image_of(good).plan.launches, image_of(good).source
    weight = re.findall(r"^    (\w+): ", source, re.MULTILINE)[launch.arguments.index(("tensor", "weight"))]
    with Measurer() as measurer:
        failure = measurer.measure(task, rewritten(good, source, f"{source}    tl.store({weight} - 1, 0.0)\n"))
        assert (failure.status, failure.detail) == ("wrong_result", "it wrote to its input weight")
        assert isinstance(measurer.measure(task, good), Measurement)


@pytest.mark.full
def test_a_store_past_the_output_is_caught_in_the_devices_memory():
    stray = rewritten(bundle(OPERATOR, "opencl"), "(*(__global uint4*)(at) = ", "(((__global uint4*)(at))[1] = ")
    with Measurer() as measurer:
        failure = measurer.check(Task(WORKLOAD, target("opencl")), stray)
    assert failure.status == "wrong_result"
    assert "it wrote outside its output" in failure.detail


def test_recorded_batches_are_checked_whatever_their_size():
    workload = Workload(operator=OPERATOR, shapes={"batches": [[3, 0, 20]]})
    with Measurer() as measurer:
        assert measurer.check(Task(workload, target("opencl")), bundle(OPERATOR, "opencl")).error < 1e-5


def test_a_folder_of_candidates_refuses_a_device_that_is_no_gpu(tmp_path):
    with pytest.raises(InputError, match="must be a GPU"):
        candidates.run(tmp_path, "cpu", 1)
