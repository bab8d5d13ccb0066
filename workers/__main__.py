"""A board's process: `python -P -m workers --server URL`. The token comes from RAGTUNE_TOKEN."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import threading
from contextlib import closing

from pydantic import ValidationError

from ragtune.connection import Connection
from ragtune.errors import InputError, RagtuneError
from ragtune.validation import explain
from wire import broker, lifetime
from workers.agent import Agent
from workers.crew import Crew
from workers.probe import probe

_START_PATIENCE_SECONDS = 10.0


def run(server: str, backend: str, name: str | None, as_json: bool) -> None:
    device = probe(backend, name)
    connection = Connection(server, os.environ.get("RAGTUNE_TOKEN"))
    agent: Agent | None = None
    with closing(Crew(device)) as crew:
        lifetime.exit_when_told(lambda: agent.leave() if agent else crew.close())
        crew.start()
        try:
            agent = Agent(connection, device, crew, _START_PATIENCE_SECONDS)
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None
        logging.getLogger("workers").info("%s (%s) is attached to %s", device.name, device.target.device_class, server)
        if as_json:
            print(json.dumps({"name": device.name, "device_class": device.target.device_class}), flush=True)
        threading.Thread(target=agent.beat, name="heartbeat", daemon=True).start()
        broker.consume(agent.welcome.broker_url, agent.welcome.queue, broker.WORK_TASK, agent.work)


def main() -> None:
    parser = argparse.ArgumentParser(prog="ragtune worker")
    parser.add_argument("--server", required=True)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--name")
    parser.add_argument("--json", dest="as_json", action="store_true")
    lifetime.start_logging()
    try:
        run(**vars(parser.parse_args()))
    except RagtuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
