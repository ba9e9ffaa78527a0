"""Decides which modules that were imported ahead a notebook can use.

Those that looked for a notebook as they loaded found none, so a cell imports them again.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from import_recorder import Recorder

SIGNS = "get_ipython", "__IPYTHON__"
# All that it concludes is one option, and importing pandas again would take far longer.
PANDAS_OPTIONS = "pandas.core.config_init"
NOTEBOOK_COLUMNS = 20
# These read the clock or draw numbers only for a tip, a comment or a docstring. All of IPython and
# of scipy.stats depends on them.
HARMLESS = "IPython.core.tips", "numpy.f2py.rules", "scipy.stats._new_distributions"


class NotebookImports:
    def __init__(self, recorder: Recorder) -> None:
        """Call this before `Conditions.finish`, which then no longer checks those names."""
        self.preloaded, self.conditions = recorder.preloaded, recorder.conditions
        self.readers = 0
        for scope, names in self.conditions.attributes.values():
            if str(scope.get("__name__")).partition(".")[0] in ("builtins", "IPython"):
                for name in SIGNS:
                    self.readers |= names.pop(name, 0)
        for name, entry in self.preloaded.entries.items():
            if name == PANDAS_OPTIONS or name.partition(".")[0] == "IPython":
                self.readers &= ~entry.bit
            if name in HARMLESS:
                self.preloaded.unusable &= ~(entry.bit & recorder.unrepeatable)

    def enter_notebook(self) -> None:
        self.preloaded.unusable |= self.readers
        if self.preloaded.module(PANDAS_OPTIONS):
            self.preloaded.on_import(PANDAS_OPTIONS, self.limit_columns)

    def limit_columns(self, _: object) -> None:
        config: Any = self.preloaded.module("pandas._config.config")
        key = "display.max_columns"
        old = config._registered_options[key]
        new = config._registered_options[key] = old._replace(defval=NOTEBOOK_COLUMNS)
        config._global_config["display"]["max_columns"] = NOTEBOOK_COLUMNS
        self.conditions.originals[id(new)] = new, old
