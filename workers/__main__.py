"""A board's process: `python -P -m workers --server URL`. The token comes from RAGTUNE_TOKEN."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from contextlib import closing

from pydantic import ValidationError

from ragtune.connection import Connection
from ragtune.errors import InputError, RagtuneError
from ragtune.validation import explain
from wire import lifetime, logs
from workers import host

_START_PATIENCE_SECONDS = 10.0
_TIMEOUT_SECONDS = 20.0


def run(server: str, backend: str, name: str | None, cores: list[str], as_json: bool) -> None:
    if len(cores) > 1:
        sys.exit(host.supervise([f"--server={server}", f"--backend={backend}"], name, cores, as_json))
    if cores:
        os.sched_setaffinity(0, host.parse_core_sets(cores)[0])
    # Imported only now, so that any thread which they start is held to the cores too.
    from workers.agent import Agent
    from workers.crew import Crew
    from workers.probe import probe

    device = probe(backend, name)
    # Taken out of the environment, so that the children which run kernels do not inherit it.
    connection = Connection(server, os.environ.pop("RAGTUNE_TOKEN", None), _TIMEOUT_SECONDS)
    agent: Agent | None = None
    with closing(Crew(device)) as crew:
        lifetime.exit_when_told(lambda: agent.leave() if agent else crew.close())
        crew.start()
        try:
            agent = Agent(connection, device, crew, _START_PATIENCE_SECONDS, name_was_chosen=bool(name))
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None
        facts = {"name": agent.welcome.name, "device_class": device.target.device_class}
        logging.getLogger("workers").info("%s (%s) is attached to %s", *facts.values(), server)
        if as_json:
            print(json.dumps(facts), flush=True)
        agent.serve(on_shut_out=lambda error: os._exit(_complain(error)))


def _complain(error: RagtuneError) -> int:
    print(f"Error: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="ragtune worker")
    parser.add_argument("--server", required=True)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--name")
    parser.add_argument("--cores", action="append", default=[])
    parser.add_argument("--json", dest="as_json", action="store_true")
    try:
        logs.start()
        run(**vars(parser.parse_args()))
    except RagtuneError as error:
        sys.exit(_complain(error))


if __name__ == "__main__":
    main()
