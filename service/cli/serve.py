"""`ragtune serve`"""

from __future__ import annotations

import time

import click

from service.cli.output import json_option, note, print_json
from service.cli.signals import StopRequest
from service.embedded.stack import running
from service.settings import Settings
from wire.lifetime import start_logging


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="A loopback address.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--no-worker", is_flag=True, help="Do not offer this machine as a board.")
@json_option
def serve(host: str, port: int, no_worker: bool, as_json: bool) -> None:
    """Run the service until Ctrl-C. Unfinished jobs go on at the next start."""
    settings, stop = Settings.from_environment(), StopRequest()
    start_logging()
    with running(settings, host, port, worker=not no_worker) as stack:
        note(f"ragtune is serving at {stack.url} (API docs at /docs), with its data in {settings.home}")
        if as_json:
            print_json({"url": stack.url, "home": str(settings.home)})
        while not stop:
            stack.keep_alive()
            time.sleep(0.2)
