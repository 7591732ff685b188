"""Errors that users are meant to read, by cause. Any other exception is a bug in this package."""


class FaaaError(Exception):
    """Base class. The message names the cause and the remedy, and never quotes a sample."""


class InputError(FaaaError, ValueError):
    """A setting, file or circuit is invalid. Retrying with the same input fails again."""


class RunTimeoutError(FaaaError, TimeoutError):
    """A node, server or device did not respond within its timeout. Resuming can succeed."""


class JobFailedError(FaaaError, RuntimeError):
    """A run, a device job or a write failed after it started. Finished rounds are kept."""
