"""Model jobs on the `rig`: real graphs, stored without the import's child, and boards with made-up times."""

import base64
import io
import json
import zlib
from contextlib import contextmanager
from unittest import mock

import graphs
import numpy as np
from sqlalchemy import select

from db.models import Task
from ragtune.runtime.bundle import read_bundle
from ragtune.workload import Workload
from service.models import importer, importing, pieces
from tuner.backends.packaging import bundle_of
from tuner.graph.frontends import Imported
from wire.assembly import read_assembly


@contextmanager
def importing_in_process(shape):
    imported = Imported(graphs.encoder(**shape), None, None)
    with (
        mock.patch.object(importing, "_in_a_child", importer.compile_upload),
        mock.patch.object(importer, "import_model", return_value=imported),
        mock.patch.object(importer, "make_probes", return_value=b"probes"),
        mock.patch.object(pieces, "PIECE_BYTES", 20_000),
    ):
        yield


def upload(rig, name="small", **shape):
    """Two layers of an encoder."""
    with importing_in_process(shape):
        return rig.client.upload_model(json.dumps(shape).encode(), name)


def calibrate(rig, model, seed=0, **shape):
    file = io.BytesIO()
    np.savez(file, input_ids=np.random.default_rng(seed).integers(0, 50, 60), offsets=[0, 25, 60])
    with importing_in_process(shape):
        return rig.client.calibrate(model.digest, file.getvalue())


def submit(rig, model, trials=16, lengths=(5, 30), precision="float32", calibration=None, **options):
    operator = {"kind": "model", "digest": model.digest, "precision": precision, "calibration": calibration}
    workload = {"operator": operator, "shapes": {"lengths": list(lengths), "batch_size": 4}}
    return rig.client.submit(workload, trials, **{"strategy": "random", **options})


def tune(rig, board, model, trials=16, **options):
    job = submit(rig, model, trials, **options)
    rig.work(board)
    return job.refresh()


def cost(operator):
    """The made-up time of a default: that of GELU's kernel, and of attention, is most of the model's."""
    if operator["kind"] == "linear":
        return operator["in_features"] * operator["out_features"] * 1e-5
    text = " ".join(operator["compute"])
    return 6e-3 if "erf" in text else 3e-3 if "softmax" in text else 1e-5


def _step_until_quiet(rig):
    """A model's step asks for its kernels' steps, and theirs for its."""
    for _ in range(20):
        with rig.service.read() as session:
            if session.scalar(select(Task.id).where(Task.step_due_at.is_not(None)).limit(1)) is None:
                return
        type(rig).step(rig)
    raise AssertionError("the steps keep asking for one another")


def board(rig, name="one", **facts):
    """A whole model takes the sum of its kernels' times. `fault(assignment, order)` may name a failure."""
    scripted, rig.step = rig.board(name, **facts), lambda: _step_until_quiet(rig)
    report_on_a_kernel, scripted.seen = scripted.report_on, []
    scripted.fault = lambda assignment, order: None

    def relative(schedule):
        return 0.4 + zlib.crc32(repr(sorted(schedule.items())).encode()) % 997 / 2000

    def by_call(assignment, digest, defaults=None):
        path = f"{scripted.path}/rounds/{assignment.round_id}/attempts/{assignment.attempt}/blobs/{digest}"
        assembly = read_assembly(scripted.http.get(path).raise_for_status().content)
        times = [
            cost(manifest.operator.canonical()) * (1 if same else relative(manifest.libraries[0].schedule))
            for at, kernel in enumerate(assembly.kernels)
            for manifest, same in [(read_bundle(kernel).manifest, defaults is None or kernel == defaults[at])]
        ]
        return [times[call.kernel] for call in assembly.graph.steps.calls], assembly.kernels

    def report_on(assignment, order):
        operator = assignment.workload["operator"]
        scripted.seen.append((operator["kind"], assignment.stage))
        if status := scripted.fault(assignment, order):
            return {"trial_id": order.id, "failure": {"status": status, "detail": "as scripted"}}
        if operator["kind"] == "model":
            default, kernels = by_call(assignment, assignment.control)
            times, _ = by_call(assignment, order.bundle, kernels)
            timed = {"seconds": sum(times), "relative": sum(times) / sum(default), "error": 2e-6}
            findings = {"reference": "a script", "least_cosine": 0.9999, "by_call": times}
            return {"trial_id": order.id, "findings": findings, "measurement": None if order.baseline else timed}
        scripted.relative, scripted.slowness = lambda order: relative(order.schedule), cost(operator) * 100
        report = report_on_a_kernel(assignment, order)
        if "bundle" in report:
            built = read_bundle(base64.b64decode(report["bundle"]))
            library = built.manifest.libraries[0].model_copy(update={"packs": (), "reads": ()})
            bundle = bundle_of(Workload.parse(assignment.workload).operator, library, built.binaries[library.digest])
            report["bundle"] = base64.b64encode(bundle).decode()
        return report

    scripted.report_on = report_on
    return scripted
