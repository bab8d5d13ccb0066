"""`ragtune serve` and `ragtune search`"""

from __future__ import annotations

import gc
import logging
import time

import click

from ragtune.errors import InputError
from ragtune.network import Tls, is_loopback
from service.cli.backends import backend_option
from service.cli.output import json_option, print_json
from service.cli.signals import StopRequest
from service.embedded.stack import running
from service.settings import Settings
from wire import logs

log = logging.getLogger("service")

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, every caller needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--no-worker", is_flag=True, help="Do not offer this machine as a board.")
@click.option("--no-search", is_flag=True, help="Leave the search to `ragtune search` processes.")
@click.option("--tls-cert", type=_FILE, envvar="RAGTUNE_TLS_CERT", help="Serve HTTPS. [RAGTUNE_TLS_CERT]")
@click.option("--tls-key", type=_FILE, envvar="RAGTUNE_TLS_KEY", help="The certificate's key. [RAGTUNE_TLS_KEY]")
@backend_option
@json_option
def serve(
    host: str,
    port: int,
    no_worker: bool,
    no_search: bool,
    tls_cert: str | None,
    tls_key: str | None,
    backend: str | None,
    as_json: bool,
) -> None:
    """Run the service until Ctrl-C. Unfinished jobs go on at the next start."""
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    if backend and no_worker:
        raise InputError("--backend is for the board that --no-worker leaves out")
    settings, stop = Settings.from_environment(), StopRequest()
    tls = Tls(tls_cert, tls_key) if tls_cert else None
    logs.start()
    with running(settings, host, port, not no_search, not no_worker, reap=True, tls=tls, backend=backend) as stack:
        gc.freeze()  # Else each full collection walks all that was imported, and stalls a request by tens of ms.
        place = "" if settings.database_url else f", with its data in {settings.home}"
        log.info(
            "ragtune is serving at %s (dashboard at /, API docs at /docs)%s", stack.url, place, extra={"url": stack.url}
        )
        if not is_loopback(host):
            risk = "" if tls else "; without --tls-cert or a TLS proxy, tokens cross the network as they are"
            log.warning("every caller needs a token, which `ragtune token create` makes%s", risk)
        if as_json:
            print_json({"url": stack.url, "home": str(settings.home)})
        while not stop:
            stack.keep_alive()
            time.sleep(0.2)


@click.command()
@json_option
def search(as_json: bool) -> None:
    """Run one search process for a service. Any number may run at once."""
    from service import search_worker

    if as_json:
        print_json({"home": str(Settings.from_environment().home)})
    search_worker.main()
