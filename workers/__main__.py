"""A board's process: `python -P -m workers --server URL`. The token comes from RAGTUNE_TOKEN."""

from __future__ import annotations

import json
import logging
import os
import socket
import sys
from contextlib import closing

from pydantic import ValidationError

from ragtune.connection import Connection
from ragtune.errors import InputError, RagtuneError
from ragtune.validation import explain
from wire import lifetime, logs
from workers import host
from workers.options import Options

_START_PATIENCE_SECONDS = 10.0
_TIMEOUT_SECONDS = 20.0


def run(options: Options) -> None:
    server, cores = options.server, options.cores
    if len(cores) <= 1 and (chosen := host.parse_core_sets(cores)[0] if cores else host.default_cores()):
        os.sched_setaffinity(0, chosen)
    # Imported only now, so that any thread which they start is held to the cores too.
    from workers.devices import device_asked_for

    device = device_asked_for(options)
    name = options.name or socket.gethostname() + device.name_suffix(options)
    if len(cores) > 1:
        sys.exit(host.supervise(options.shared_arguments(), name, cores, options.as_json))
    from workers.agent import Agent
    from workers.pool import WorkerPool

    board = device.probe(options)
    # Taken out of the environment, so that the children which run kernels do not inherit it.
    connection = Connection(server, os.environ.pop("RAGTUNE_TOKEN", None), _TIMEOUT_SECONDS)
    agent: Agent | None = None
    with closing(WorkerPool(board)) as pool:
        lifetime.exit_when_told(lambda: agent.leave() if agent else pool.close())
        pool.start()
        try:
            agent = Agent(connection, name, device, board, pool, _START_PATIENCE_SECONDS, bool(options.name))
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None
        facts = {"name": agent.welcome.name, "device_class": agent.welcome.device_class}
        logging.getLogger("workers").info("%s (%s) is attached to %s", *facts.values(), server)
        if options.as_json:
            print(json.dumps(facts), flush=True)
        agent.serve(on_shut_out=lambda error: os._exit(_complain(error)))


def _complain(error: RagtuneError) -> int:
    print(f"Error: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def main() -> None:
    try:
        logs.start()
        run(Options.parse(sys.argv[1:]))
    except RagtuneError as error:
        sys.exit(_complain(error))


if __name__ == "__main__":
    main()
