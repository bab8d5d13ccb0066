"""Every error that ragtune raises."""


class RagtuneError(Exception):
    """The root of the tree."""


class InputError(RagtuneError, ValueError):
    """The caller gave something wrong: a workload, a file, a schedule, an array."""


class BundleError(InputError):
    """A bundle is damaged, too new, or has nothing for this machine."""


class ServiceError(RagtuneError):
    """The service could not be reached, or refused a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or None if no answer came."""


class RequestError(ServiceError, InputError):
    """The service found the request wrong, or does not know what it names."""


class JobError(RagtuneError):
    """A job failed."""


class WaitTimeout(RagtuneError, TimeoutError):
    """A job did not end in the time given. It goes on."""
