"""A real API on a real port, with the test itself as the search process, the reaper and the boards."""

import base64
import socket
import zlib
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from sqlalchemy import select, update

import ragtune
from db.models import Round, Task
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.target import Target, host_target
from ragtune.version import VERSION
from service import reaper
from service.embedded.stack import running
from service.jobs.step import run_step
from service.settings import Settings
from tuner.backends import get_backend
from wire.messages import Assignment

OPERATOR = {"kind": "linear", "in_features": 96, "out_features": 160}


@pytest.fixture(scope="session")
def template():
    operator, target = ragtune.Workload(operator=OPERATOR, shapes={"lengths": [1]}).operator, host_target()
    backend = get_backend("cpu")
    return read_bundle(backend.build(operator, backend.space(operator, target, 1).default, target, 1))


class ScriptedBoard:
    """It speaks the boards' protocol, with made-up libraries, and times that `relative` decides."""

    def __init__(self, http, template, name, model, cpus=4, arch="x86_64", **facts):
        self.http, self.template = http, template
        self.target = Target(arch=arch, isa="avx2" if arch == "x86_64" else "neon", model=model)
        self.relative = lambda order: 0.5 + zlib.crc32(repr(order.schedule).encode()) % 9973 / 9973
        self.slowness, self.gains = 1, None
        self.facts = {
            "name": name,
            "host": socket.gethostname(),
            "target": self.target.model_dump(),
            "cpus": cpus,
            "memory_bytes": 1 << 30,
            "timing": "measured",
            "version": VERSION,
            "generator_version": get_backend("cpu").generator_version,
            **facts,
        }
        self.welcome = http.post("/v1/boards", json=self.facts).raise_for_status().json()
        self.path = f"/v1/boards/{self.welcome['device_id']}"

    def claim(self):
        claimed = self.http.post(f"{self.path}/claim").raise_for_status().json()
        return claimed and Assignment(**claimed)

    def call(self, assignment, action, **options):
        lease = f"{self.path}/rounds/{assignment.round_id}/attempts/{assignment.attempt}"
        return self.http.post(f"{lease}/{action}", **{"json": [], **options})

    def report_on(self, assignment, order):
        if assignment.stage == "build":
            bundle = base64.b64encode(self._bundle(assignment, order)).decode()
            return {"trial_id": order.id, "bundle": bundle, "phases": {"build": 0.25}}
        if order.baseline:
            return {"trial_id": order.id}
        relative = 1.0 if order.bundle == assignment.control else self.relative(order)
        if isinstance(relative, str):
            return {"trial_id": order.id, "failure": {"status": relative, "detail": "as scripted"}}
        timed = {"seconds": relative / 100 * self.slowness, "relative": relative}
        return {"trial_id": order.id, "measurement": timed, "gains": self.gains if assignment.gains else None}

    def run(self, assignment):
        reports = [self.report_on(assignment, order) for order in assignment.trials]
        self.call(assignment, "release", json=reports).raise_for_status()

    def _bundle(self, assignment, order):
        target = assignment.target.baseline() if order.baseline else assignment.target
        binary = repr((target, order.schedule)).encode()
        fields = {"target": target, "threads": assignment.threads, "schedule": order.schedule}
        library = self.template.manifest.libraries[0].model_copy(update={**fields, "digest": digest_of(binary)})
        manifest = self.template.manifest.model_copy(update={"libraries": (library,)})
        return write_bundle(Bundle(manifest, {library.digest: binary}))


class Rig:
    def __init__(self, stack, http, client, template, cleanup):
        self.service, self.http, self.client, self._template = stack.service, http, client, template
        self.stack, self._cleanup = stack, cleanup

    def workload(self, lengths=(5, 40)):
        return {"operator": OPERATOR, "shapes": {"lengths": list(lengths)}}

    def submit(self, trials=4, lengths=(5, 40), **options):
        return self.client.submit(self.workload(lengths), trials, **{"strategy": "random", **options})

    def board(self, name="one", model="alpha", token=None, **facts):
        return ScriptedBoard(self.http_with(token) if token else self.http, self._template, name, model, **facts)

    def token(self, role, name=None):
        """From the first token on, `http` has none and is refused, while `client` is an admin."""
        self.client = self._cleanup.enter_context(ragtune.Client(self.stack.url, self.stack.token))
        return self.client.create_token(name or role, role).token

    def http_with(self, token):
        options = {"headers": {"Authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 60}
        return self._cleanup.enter_context(httpx.Client(base_url=self.stack.url, **options))

    def lapse(self):
        """Let every lease run out."""
        with self.service.write() as session:
            session.execute(update(Round).values(lease_expires_at=1.0))
        reaper.reap(self.service)

    def step(self):
        with self.service.read() as session:
            due = session.scalars(select(Task.id).where(Task.step_due_at.is_not(None)).order_by(Task.id)).all()
        for task_id in due:
            run_step(self.service, task_id)

    def work(self, *boards, stages=1000):
        """Take turns until there is no work, or that many stages have run."""
        for _ in range(stages):
            self.step()
            claims = [(board, assignment) for board in boards if (assignment := board.claim())]
            if not claims:
                return
            for board, assignment in claims:
                board.run(assignment)

    def tune(self, board, trials=4, **options):
        job = self.submit(trials, **options)
        self.work(board)
        return job.refresh()


@contextmanager
def _rig_at(home, template, **urls):
    with ExitStack() as cleanup:
        settings = Settings(home, lease_seconds=600, **urls)
        stack = cleanup.enter_context(running(settings, search=False, worker=False))
        http = cleanup.enter_context(httpx.Client(base_url=stack.url, trust_env=False, timeout=60))
        yield Rig(stack, http, cleanup.enter_context(ragtune.Client(stack.url)), template, cleanup)


@pytest.fixture
def rig(tmp_path, template, stack_urls):
    with _rig_at(tmp_path / "home", template, **stack_urls) as rig:
        yield rig


@pytest.fixture
def laptop(rig, tmp_path, template):
    """A second service, on SQLite."""
    with _rig_at(tmp_path / "laptop", template) as second:
        yield second
