"""IPython as a service to cells: its syntax, magics, formatters and events. It runs no cell."""

from __future__ import annotations

import ast
import atexit
import functools
import os
import subprocess
import sys
import tempfile

from IPython.core.compilerop import CachingCompiler
from IPython.core.history import HistoryManager
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from traitlets.config import Config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from notebook import Notebook

# Outside what a diff covers, whatever `HOME` and `TMPDIR` are.
DIRECTORY = "/dev/shm/.ipython"
STANDARD_SYNTAX = TransformerManager()


class Compiler(CachingCompiler):  # type: ignore[misc]
    """Names the code that a magic runs as a cell of its own."""

    cell = parts = 0

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        self.parts += 1
        return f"<cell {self.cell}, part {self.parts}>"


class ZMQInteractiveShell(InteractiveShell):  # type: ignore[misc]
    """Libraries know Jupyter by this name, by `kernel`, and by `IPKernelApp` in the config."""

    def __init__(self, notebook: Notebook) -> None:
        self.notebook, self.kernel = notebook, notebook.stand_in.kernel
        self.tracebacks = notebook.load_helper("tracebacks")
        self.outputs = notebook.load_helper("ipython_outputs")
        config = Config(IPKernelApp={"name": "oncevm"}, HistoryManager={"enabled": False})
        # IPython sets `_` and more in the module that it is given, so it gets ours only afterwards.
        super().__init__(
            ipython_dir=DIRECTORY,
            user_module=type(sys)("__main__"),
            config=config,
            colors="nocolor",
            compiler_class=Compiler,
            display_pub_class=self.outputs["Publisher"],
            displayhook_class=self.outputs["ResultHook"],
        )
        self.user_module, self.user_ns = sys.modules["__main__"], notebook.scope
        self.ns_table.update(user_global=self.user_ns, user_local=self.user_ns)
        self.builtin_trap.auto_builtins = {}
        # `%cd` and `%bookmark` need not remember anything for a later session.
        self.db: dict[str, object] = {}
        # It would empty the namespace before the runner has flushed the files in it.
        atexit.unregister(self.atexit_operations)
        self.set_hook("show_in_pager", print_page, 99)
        self.follow_cd()
        self.enter_cell()

    def leave_alone(self, *_: object) -> None:
        """The interpreter must be the same with a shell as without."""

    init_sys_modules = init_virtualenv = init_prompts = init_completer = enable_gui = leave_alone

    @functools.cached_property
    def Completer(self) -> Any:
        super().init_completer()
        return vars(self)["Completer"]

    def init_builtins(self) -> None:
        super().init_builtins()
        vars(sys.modules["builtins"])["display"] = self.notebook.displays.display

    def init_user_ns(self) -> None:
        self.user_ns.update(self.notebook.names)
        self.user_ns_hidden.update(self.notebook.names)

    def init_history(self) -> None:
        notebook = self.notebook
        self.history_manager = HistoryManager(shell=self, parent=self, hist_file=":memory:")
        self.history_manager.input_hist_raw = notebook.raw_inputs
        self.history_manager.input_hist_parsed = notebook.inputs
        self.history_manager.output_hist = notebook.outputs
        self.history_manager.dir_hist = notebook.names["_dh"]

    def init_display_formatter(self) -> None:
        self.display_formatter = self.outputs["Formatter"](parent=self)
        self.configurables.append(self.display_formatter)

    def init_alias(self) -> None:
        super().init_alias()
        for name, command in self.alias_manager.aliases:
            if " --color" in command:
                self.alias_manager.define_alias(name, command.replace(" --color", ""))

    def follow_cd(self) -> None:
        """Jupyter imports from the current directory, which until now has been the workspace."""
        real = self.find_line_magic("cd")

        @functools.wraps(real)
        def cd(line: str = "") -> None:
            real(line)
            if "" not in sys.path:
                sys.path.insert(0, "")

        self.register_magic_function(cd, "line", "cd")

    def enter_cell(self) -> None:
        self.execution_count = self.compile.cell = self.notebook.count
        self.compile.parts = 0
        source = self.notebook.raw_inputs[-1]
        self.cell = ExecutionResult(ExecutionInfo(source, True, False, True, None))
        self.cell.execution_count, self.cell.info.transformed_cell = self.execution_count, source

    def begin_cell(self) -> None:
        self.enter_cell()
        self.events.trigger("pre_execute")
        self.events.trigger("pre_run_cell", self.cell.info)

    def end_cell(self, value: object, error: BaseException | None) -> None:
        self.cell.result, self.cell.error_in_exec = value, error
        self.last_execution_result, self.last_execution_succeeded = self.cell, error is None
        self.events.trigger("post_execute")
        self.events.trigger("post_run_cell", self.cell)

    def has_own_transformers(self) -> bool:
        """Whether the program has added some, which must then see every cell."""
        ours, standard = self.input_transformer_manager, STANDARD_SYNTAX
        return bool(self.input_transformers_post) or vars(ours) != vars(standard)

    def rewrite(self, tree: Any) -> Any:
        """Applies `ast_transformers` and `ast_node_interactivity`."""
        tree = self.transform_ast(tree)
        shown = self.ast_node_interactivity
        last = tree.body[-1] if tree.body else None
        if shown == "all":
            for node in tree.body[:-1]:
                if isinstance(node, ast.Expr):
                    hook = ast.parse("get_ipython().displayhook", mode="eval").body
                    for part in ast.walk(hook):
                        ast.copy_location(part, node)
                    node.value = ast.Call(hook, [node.value], [])
        elif shown == "none" and last:
            tree.body.append(ast.copy_location(ast.Pass(), last))
        elif shown == "last_expr_or_assign" and last:
            targets = getattr(last, "targets", [getattr(last, "target", None)])
            is_assignment = isinstance(last, ast.Assign | ast.AugAssign | ast.AnnAssign)
            if is_assignment and len(targets) == 1 and isinstance(targets[0], ast.Name):
                name = ast.Expr(ast.Name(targets[0].id, ast.Load()))
                tree.body.append(ast.copy_location(name, last))
        ast.fix_missing_locations(tree)
        return tree

    def system(self, command: str) -> None:
        """Unlike IPython's, it uses no terminal, so the output has no colours and no `\\r`."""
        if command.rstrip().endswith("&"):
            raise OSError("Background processes not supported.")
        words = [os.environ.get("SHELL", "/bin/bash"), "-c", self.var_expand(command, depth=1)]
        if sys.__stdout__ and sys.stdout is sys.__stdout__:
            sys.__stdout__.flush()
            code = subprocess.call(words, stderr=subprocess.STDOUT)
        else:
            with tempfile.TemporaryFile("w+", errors="replace", newline="") as output:
                code = subprocess.call(words, stdout=output, stderr=subprocess.STDOUT)
                output.seek(0)
                print(output.read(), end="")
        self.user_ns["_exit_code"] = code
        if code and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(code, command)

    def showtraceback(self, exc_tuple: Any = None, *_: object, **__: object) -> None:
        if error := (exc_tuple or sys.exc_info())[1]:
            self.tracebacks["complain"](self.tracebacks["describe"](error)[1])
            if not self.display_formatter.depth:
                self.notebook.shown_error = error

    def showsyntaxerror(self, *_: object, **__: object) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def enable_matplotlib(self, gui: str | None = None) -> tuple[str, str]:
        """Figures are displayed whichever backend is asked for."""
        return "inline", "inline"

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        if "InlineBackend" in config:
            self.outputs["configure_figures"](self, self.config.InlineBackend)


def print_page(_: object, data: Any, **__: object) -> None:
    text = data["text/plain"] if isinstance(data, dict) else data
    print(text.rstrip("\n"))
