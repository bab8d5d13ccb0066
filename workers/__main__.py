"""A board's process: `python -P -m workers --server URL`. The token comes from RAGTUNE_TOKEN."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import threading

from pydantic import ValidationError

from ragtune.connection import Connection
from ragtune.errors import InputError, RagtuneError
from ragtune.validation import explain
from wire import broker, lifetime
from workers.agent import Agent
from workers.measuring import Measurer
from workers.probe import probe

_START_PATIENCE_SECONDS = 10.0


def run(server: str, backend: str, name: str | None) -> None:
    device = probe(backend, name)
    connection = Connection(server, os.environ.get("RAGTUNE_TOKEN"))
    agent: Agent | None = None
    with Measurer() as measurer:
        lifetime.exit_when_told(lambda: agent.leave() if agent else measurer.close())
        measurer.start()
        try:
            agent = Agent(connection, device, measurer, _START_PATIENCE_SECONDS)
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None
        logging.getLogger("workers").info("%s (%s) is attached to %s", device.name, device.target.device_class, server)
        threading.Thread(target=agent.beat, name="heartbeat", daemon=True).start()
        broker.consume(agent.welcome.broker_url, agent.welcome.queue, broker.WORK_TASK, agent.work)


def main() -> None:
    parser = argparse.ArgumentParser(prog="ragtune worker")
    parser.add_argument("--server", required=True)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--name")
    lifetime.start_logging()
    try:
        run(**vars(parser.parse_args()))
    except RagtuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
