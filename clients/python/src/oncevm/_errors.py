"""The client's exceptions. Code that fails raises none: see `Run.status`."""


class Error(Exception):
    """The base class of the exceptions below. Itself, it means that a project cannot be read."""


class Problem(Error):
    """The service rejected the request, or its host failed."""

    def __init__(
        self, code: str, detail: str, status: int, retryable: bool, field: str | None
    ) -> None:
        # Pass every argument, so that the exception can be pickled.
        super().__init__(code, detail, status, retryable, field)
        self.code = code
        self.detail = detail
        self.status = status
        self.retryable = retryable
        self.field = field

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class TransportError(Error):
    """No complete response arrived, so the request may or may not have taken effect."""
