"""The line that may come before a cell's source: the byte 1, then words that hold for that cell."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from notebook import Notebook
    from rich_results import RichResults


class Header:
    def __init__(self, notebook: Notebook) -> None:
        self.notebook = notebook
        self.rich: RichResults | None = None
        self.old_variables: dict[bytes, bytes | None] = {}

    def apply(self, words: list[bytes]) -> None:
        notebook = self.notebook
        for word in words:
            if word == b"rich":
                if not self.rich:
                    self.rich = notebook.load_helper("rich_results")["RichResults"](notebook)
                notebook.displays.rich = self.rich
            elif word.startswith(b"env="):
                name, _, value = bytes.fromhex(word[4:].decode()).partition(b"=")
                self.old_variables.setdefault(name, os.environb.get(name))
                # A module that was imported ahead may have read it.
                notebook.preloaded.has_job_changes = True
                os.environb[name] = value

    def undo(self) -> None:
        self.notebook.displays.rich = None
        while self.old_variables:
            name, value = self.old_variables.popitem()
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
