"""Errors, divided by whose fault they are."""


class ConfigError(Exception):
    """The operator's: a flag, a file, a port or a store that can't be used. The message is one line."""


class StoreError(Exception):
    """The store could not be read or written."""


class ApiError(Exception):
    """Ends a request. The client gets it in the API's error shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    @property
    def for_log(self) -> str:
        """The message of a client's error may quote its request, so only its code is logged."""
        return self.message if self.status >= 500 else self.code


class UnreadableError(Exception):
    """A body that Foldline can't make sense of, which is for the upstream to judge."""


class ProducerError(Exception):
    """A producer made nothing usable. The message names the cause and holds no content."""

    def __init__(self, cause: str, *, retryable: bool = False, unsupported: bool = False, retry_after: int = 0) -> None:
        super().__init__(cause)
        self.retryable, self.unsupported, self.retry_after = retryable, unsupported, retry_after


class NoRoomError(ProducerError):
    """This conversation leaves a producer no room, which says nothing against the producer."""
