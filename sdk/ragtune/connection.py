"""HTTP to a service, with its refusals raised as our errors."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ragtune.errors import InputError, RequestError, ServiceError
from ragtune.version import VERSION

if TYPE_CHECKING:
    import httpx

_BAD_INPUT = (400, 404, 413, 422)
_TOO_FAST = 429
_AWAY = (None, _TOO_FAST, 502, 503, 504)
_RATE_PATIENCE_SECONDS = 30.0
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_Read = TypeVar("_Read")


class _Untrusted(ServiceError):
    """The server's certificate was refused, which waiting will not mend."""


def is_transient(error: ServiceError) -> bool:
    return error.status in _AWAY and not isinstance(error, _Untrusted)


class Connection:
    """Any number of threads may share one."""

    def __init__(
        self, url: str, token: str | None = None, timeout: float = 60.0, ca_file: str | os.PathLike[str] | None = None
    ) -> None:
        import ssl

        import httpx  # Programs that only load bundles never pay for it.

        try:
            address = httpx.URL(url)
        except (httpx.InvalidURL, TypeError, ValueError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or not 0 <= (address.port or 0) < 65536:
            raise InputError(f"the server must be a URL such as http://127.0.0.1:8000, not {url!r}")
        if token and not (token.isascii() and token.strip().isprintable()):
            raise InputError("the token holds characters that no token has")
        self.url = url.rstrip("/")
        headers = {"User-Agent": f"ragtune/{VERSION}"} | ({"Authorization": f"Bearer {token.strip()}"} if token else {})
        # A proxy from the environment cannot reach this machine's loopback.
        trust_env = address.host not in LOOPBACK
        self.ca_file = os.fspath(ca_file or os.environ.get("RAGTUNE_CA_FILE") or "") or None
        try:
            verify = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else True
        except OSError as error:
            raise InputError(f"cannot use {self.ca_file} as a CA's PEM certificate: {error.strerror}") from None
        self._http = httpx.Client(
            base_url=address, headers=headers, timeout=timeout, trust_env=trust_env, verify=verify
        )

    def request(self, method: str, path: str, patience: float = 0.0, **options: Any) -> bytes:
        """Send again for `patience` seconds while the service is away. Only for requests that are safe to repeat.

        A request that was refused for its rate did nothing, so any such is sent again.
        """
        return self._exchange(lambda response: response.read(), method, path, patience, options)

    def download(self, path: str, file: Path, **options: Any) -> None:
        """Write an answer to a file as it comes, since a model may be larger than the memory that is free."""

        def save(response: httpx.Response) -> None:
            with file.open("wb") as sink:
                sink.writelines(response.iter_bytes())

        self._exchange(save, "GET", path, 0.0, options)

    def _exchange(
        self, read: Callable[[httpx.Response], _Read], method: str, path: str, patience: float, options: dict[str, Any]
    ) -> _Read:
        started, pause = time.monotonic(), 0.1
        while True:
            try:
                with self.stream(method, path, **options) as response:
                    return read(response)
            except ServiceError as error:
                allowed = max(patience, _RATE_PATIENCE_SECONDS) if error.status == _TOO_FAST else patience
                if not is_transient(error) or time.monotonic() + pause > started + allowed:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, 2.0)

    def json(self, method: str, path: str, patience: float = 0.0, **options: Any) -> Any:
        body = self.request(method, path, patience, **options)
        try:
            return json.loads(body)
        except ValueError:
            raise ServiceError(f"{self.url} is not a ragtune service: its answer is not JSON", 200) from None

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        import httpx

        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                advice = "if its CA is private, name the CA's certificate with --ca-file or RAGTUNE_CA_FILE"
                raise _Untrusted(f"cannot trust {self.url}: {cause}; {advice}") from None
            raise ServiceError(f"cannot reach {self.url}: {cause}; is `ragtune serve` running there?") from None

    def close(self) -> None:
        self._http.close()

    def _refusal(self, response: httpx.Response) -> ServiceError:
        status = response.status_code
        try:
            return (RequestError if status in _BAD_INPUT else ServiceError)(str(response.json()["detail"]), status)
        except (ValueError, KeyError, TypeError):
            return ServiceError(f"{self.url} answered {status} {response.reason_phrase}", status)
