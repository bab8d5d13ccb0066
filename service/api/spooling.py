"""Long answers, written to a temporary file before they are sent, so that a slow client holds no transaction."""

from __future__ import annotations

import asyncio
import tempfile
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import IO

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

STALL_SECONDS = 60.0
"""A client that takes no chunk for this long is dropped."""
_CHUNK_BYTES = 1 << 16
_WRITERS = ThreadPoolExecutor(2, "spool")
"""Each holds a database connection. Other requests need the rest."""


async def spooled(
    request: Request, chunks: Generator[bytes, None, None], media_type: str, name: str
) -> StreamingResponse:
    unwanted = threading.Event()
    writing = asyncio.wrap_future(_WRITERS.submit(_write, chunks, unwanted))
    try:
        while not (await asyncio.wait([writing], timeout=0.2))[0]:
            if await request.is_disconnected():
                unwanted.set()
    finally:
        unwanted.set()
    return Download(writing.result(), media_type, name)


def _write(chunks: Generator[bytes, None, None], unwanted: threading.Event) -> IO[bytes]:
    with closing(chunks), ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        while not unwanted.is_set() and (chunk := next(chunks, None)) is not None:
            file.write(chunk)
        file.flush()
        on_failure.pop_all()
    return file


class Download(StreamingResponse):
    def __init__(self, file: IO[bytes], media_type: str, name: str, chunk_bytes: int = _CHUNK_BYTES) -> None:
        """The file's position is its end. It is closed when it has been sent."""
        headers = {"Content-Disposition": f'attachment; filename="{name}"', "Content-Length": str(file.tell())}
        file.seek(0)
        super().__init__(iter(lambda: file.read(chunk_bytes), b""), media_type=media_type, headers=headers)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        with self._file, suppress(TimeoutError):
            await super().__call__(scope, receive, send_in_time)
