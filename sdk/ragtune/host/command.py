"""The command, which is both `ragtune host` and `python -m ragtune.host`."""

from __future__ import annotations

import functools
import json
import logging
import re
import threading
from contextlib import ExitStack

import click

from ragtune import network
from ragtune.client import Client
from ragtune.errors import InputError
from ragtune.host.limits import Limits
from ragtune.runtime.archive import WrongKind
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.loading import load_model

log = logging.getLogger("ragtune.host")

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("bundle")
@click.option("--host", "address", default="127.0.0.1", help="Beyond loopback, give an --api-key too.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free one.")
@click.option("--threads", type=_COUNT, help="The default is the tuned count.")
@click.option("--device", default="cpu", help="Or a GPU, such as cuda:0.")
@click.option("--api-key", envvar="RAGTUNE_API_KEY", help="Callers send it as a bearer token. [RAGTUNE_API_KEY]")
@click.option("--max-batch-tokens", type=_COUNT, default=Limits.batch_tokens, help="In one call of the model.")
@click.option("--max-queue", type=_COUNT, default=Limits.queue, help="Unanswered requests; more get 429.")
@click.option("--max-inputs", type=_COUNT, default=Limits.inputs, help="Texts in a request; more get 413.")
@click.option("--max-body-bytes", type=_COUNT, default=Limits.body_bytes, help="A larger request gets 413.")
@click.option("--server", metavar="URL", help="Swap to the bundle that this service serves, whenever that changes.")
@click.option("--token", envvar="RAGTUNE_TOKEN", help="For the service. [RAGTUNE_TOKEN]")
@click.option("--workload", metavar="HASH", help="Follow this workload of the same model, not the bundle's own.")
@click.option("--poll-seconds", type=click.FloatRange(0.05, 86400), default=2.0, help="Between looks at the service.")
@click.option("--json", "as_json", is_flag=True, help="Print the address as JSON.")
def host(
    bundle: str,
    address: str,
    port: int,
    threads: int | None,
    device: str,
    api_key: str | None,
    max_batch_tokens: int,
    max_queue: int,
    max_inputs: int,
    max_body_bytes: int,
    server: str | None,
    token: str | None,
    workload: str | None,
    poll_seconds: float,
    as_json: bool,
) -> None:
    """Serve a model's BUNDLE over HTTP, for embeddings, reranking and classification, until SIGTERM or Ctrl-C."""
    # Not above, since `ragtune --help` imports every command.
    from ragtune.host.app import create_app
    from ragtune.host.follower import Follower
    from ragtune.host.server import serve
    from ragtune.host.state import Host

    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("--api-key must be printable ASCII with no spaces, and not empty")
    if workload and not server:
        raise InputError("--workload names what to follow on a service: add --server")
    if workload and not re.fullmatch("[0-9a-f]{64}", workload):
        raise InputError(f"--workload must be a hash of 64 hexadecimal digits, not {workload!r}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    for chatty in ("httpx", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        state = Host(
            load_model(bundle, threads, device), Limits(max_batch_tokens, max_queue, max_inputs, max_body_bytes)
        )
    except WrongKind:
        raise InputError(
            f"{bundle} holds one operator, and the server needs a model: `ragtune model` makes one"
        ) from None
    with ExitStack() as cleanup:
        cleanup.callback(state.batcher.close)
        listener = cleanup.enter_context(network.listen(address, port))
        if server:
            if not (workload := workload or state.workload_hash):
                raise InputError(f"{bundle} does not say which workload it was tuned for: give --workload")
            load = functools.partial(load_model, threads=state.tasks.model.threads, device=device)
            here = get_executor(device).target(device).device_class
            follower, stop = Follower(state, Client(server, token), workload, here, load), threading.Event()
            cleanup.callback(stop.set)
            threading.Thread(target=follower.run, args=(poll_seconds, stop), name="follower", daemon=True).start()
        exposed, url = not network.is_loopback(listener.getsockname()[0]), network.url_of(listener)
        if exposed and not api_key:
            log.warning("anyone who can reach this address can use the model: give an --api-key")

        def announce() -> None:
            log.info("ragtune is serving at %s", url)
            if as_json:
                print(json.dumps({"url": url}), flush=True)

        serve(create_app(state, api_key, exposed), state, listener, announce)
