"""What the client raises. Code that fails raises nothing: see `Run.status`."""


class Error(Exception):
    """The base of the errors below."""


class Problem(Error):
    """The service refused the request, or its host failed."""

    def __init__(
        self, code: str, detail: str, status: int, retryable: bool, field: str | None
    ) -> None:
        # All of them, so that it can be pickled.
        super().__init__(code, detail, status, retryable, field)
        self.code = code
        self.detail = detail
        self.status = status
        self.retryable = retryable
        self.field = field

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class TransportError(Error):
    """No whole answer came from the service, so the request may or may not have taken effect."""
