"""Every error that ragtune raises."""


class RagtuneError(Exception):
    """The root of the tree."""


class InputError(RagtuneError, ValueError):
    """The caller gave something wrong: a workload, a file, a schedule, an array."""


class BundleError(InputError):
    """A bundle is damaged, too new, or has nothing for this machine."""
