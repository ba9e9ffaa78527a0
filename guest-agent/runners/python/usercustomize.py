"""The Python runner.

The agent starts a real `python3 main.py`, and `site` imports this module. It loads what jobs
often need, hides it, and stops the interpreter just before it reads main.py. The snapshot is
taken there. When a job arrives, the interpreter itself goes on to compile and run the file, so
no frame of ours is beneath the program, and it ends as any Python program does.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any, NoReturn

    from buffering import BufferedOutput
    from early_imports import Packages
    from import_recorder import Recorder
    from job_source import JobSource
    from preloaded import PreloadedModules
    from quick_exit import QuickExit

JOB_FD = 3
READY_FD = 4
# Each further interpreter of a sandbox has a directory of its own.
CONTEXT = os.environ.pop("ONCEVM_CONTEXT", None)
JOB_DIR = CONTEXT or "/run/oncevm/job"
INPUTS = f"{JOB_DIR}/inputs"
STDIN = f"{JOB_DIR}/stdin"
RESULT = f"{JOB_DIR}/result"
ERROR = f"{JOB_DIR}/error"
MAX_REPORT_CHARS = 16_000
SHORT_FILE_BYTES = 16_384

# A warm start relies on these interpreters' bytecode and import system. Any other starts cold.
KNOWN_VERSIONS = (3, 11), (3, 12), (3, 13), (3, 14), (3, 15)
IS_KNOWN = (
    sys.version_info[:2] in KNOWN_VERSIONS
    and sys.implementation.name == "cpython"
    and not sys.abiflags
)
LAST_ERROR = "last_exc" if sys.version_info >= (3, 12) else "last_value"

NEEDED_FIRST = ["atexit", "io", "opcode"]
NEEDED = ["gc", "json", "traceback", "collections.abc"]

# Only modules whose import reads no clock or generator, or whose state `begin` refreshes.
PRELOADED = """
    ast re math cmath random string textwrap time datetime calendar collections
    collections.abc itertools functools operator heapq bisect array copy enum typing dataclasses
    contextlib csv decimal fractions statistics struct base64 binascii pathlib pprint signal
    threading queue subprocess tempfile shutil unicodedata urllib.parse resource ctypes
""".split()

LATER_HELPERS = """
    buffering cell_header cell_syntax cells charts displays figures generators ipython_outputs
    ipython_shell last_cell native_random notebook results rich_results tracebacks
""".split()

WARM_UP_SOURCE = b"""
def handler(inputs):
    return [f"{key}" for key in inputs if key]
print(1 + 1, "text", handler({"n": 1}), file=sink, flush=True)
"""

bootstrap_external: Any = sys.modules["_frozen_importlib_external"]


class Runner:
    def __init__(self, is_warm: bool, imports: list[str]) -> None:
        self.pid = os.getpid()
        self.is_warm = is_warm
        self.base_kib = resident_kib() if is_warm else 0
        self.has_begun = False
        self.environment = dict(os.environ)
        self.source: JobSource | None = None
        self.buffered_output: BufferedOutput | None = None
        preloaded = helper("preloaded")
        self.preloaded: PreloadedModules = preloaded["PreloadedModules"](os.getcwd(), is_warm)
        if not IS_KNOWN:
            self.preloaded.unusable = -1
        elif hasattr(sys, "lazy_modules"):
            self.preloaded.lazy_imports = helper("lazy_imports")["LazyImports"]()
        self.preloaded.load(NEEDED_FIRST)
        recorder = self.make_recorder(preloaded["is_standard"]) if is_warm else None
        self.preloaded.load(NEEDED + PRELOADED if is_warm else NEEDED, recorder)
        self.json, self.traceback = sys.modules["json"], sys.modules["traceback"]
        self.collections_abc = sys.modules["collections.abc"]
        self.random, self.io = sys.modules.get("random"), sys.modules["io"]
        self.main_frame: FrameType | None = None
        self.function_succeeded = False
        codes = sys.modules["opcode"].opmap
        self.returns = {codes.get("RETURN_VALUE"), codes.get("RETURN_CONST")}
        self.quick_exit: QuickExit | None = None
        atexit = sys.modules["atexit"]
        if is_warm:
            self.quick_exit = helper("quick_exit")["QuickExit"](self.preloaded)
            self.warm_up()
        self.preloaded.hide()
        # Registered first, so it runs after the program's own hooks.
        atexit.register(self.at_exit)
        # These run just before it, so that a tracer that was left on does not see it.
        atexit.register(sys.settrace, None)
        atexit.register(sys.setprofile, None)
        self.packages: Packages | None = None
        if recorder:
            recorder.conditions.settings.append(self.preloaded.module("copyreg").dispatch_table)
        if recorder and imports:
            self.packages = helper("early_imports")["Packages"](recorder, helper, open_memory_file)
            self.packages.load(imports)
            self.notebook_imports = helper("notebook_imports")["NotebookImports"](recorder)
        self.compiled = {it: compile_helper(it) for it in LATER_HELPERS if is_warm}
        if self.quick_exit:
            self.source_class = helper("job_source")["JobSource"]
            self.heap = helper("heap")
            # This packs the objects that a job's imports touch into few pages.
            self.quick_exit.gc.collect()
            self.heap["fill_holes"]()
            self.preloaded.prepare(self.packages.names if self.packages else ())
            self.heap["leave_spare_memory"]()
            # Collections, and the interpreter's end, then leave the snapshot's pages alone.
            self.quick_exit.gc.collect()
            self.heap["fill_holes"]()
            self.quick_exit.freeze()
            # A frozen __main__ would never be collected, nor would the files in it be flushed.
            main = type(sys)("__main__")
            vars(main).update(vars(sys.modules["__main__"]))
            if "__annotations__" in vars(main):
                main.__annotations__ = {}
            sys.modules["__main__"] = main

        # The interpreter makes the script's loader after it opens the file and before it reads it.
        self.loader = bootstrap_external.SourceFileLoader
        bootstrap_external.SourceFileLoader = self.await_job

    def make_recorder(self, is_standard: Callable[[object], bool]) -> Recorder:
        self.preloaded.conditions = helper("import_conditions")["Conditions"](
            self.preloaded, is_standard
        )
        find_reads = helper("attribute_reads")["find_reads"]
        recorder: Recorder = helper("import_recorder")["Recorder"](
            self.preloaded, self.preloaded.conditions, find_reads, is_standard
        )
        return recorder

    def warm_up(self) -> None:
        """Runs a small job, so that the host maps the pages that the real job will need."""
        job = self.json.loads(self.json.dumps({"seed": "0f" * 32, "args": [1.5, None]}))
        if self.random:
            self.random.seed(int(job["seed"], 16))
        scope = {"sink": self.io.TextIOWrapper(self.io.BytesIO(), "utf-8", write_through=True)}
        code = compile(WARM_UP_SOURCE, "<warm-up>", "exec", dont_inherit=True)
        sys.setprofile(lambda *_: sys.setprofile(None))
        exec(code, scope)
        scope.clear()
        if self.quick_exit:
            self.quick_exit.find_finalizable(self.quick_exit.gc.get_objects())

    def await_job(self, name: str, path: str) -> Any:
        if name != "__main__":
            return self.loader(name, path)
        bootstrap_external.SourceFileLoader = self.loader
        if self.quick_exit:
            self.source = self.source_class(path)
            self.quick_exit.count_modules(has_packages=bool(self.packages))
        job = read_job(self.base_kib, self.warm_up_in_pool, self.prepare_batch)
        self.begin(self.json.loads(job), path)
        return self.loader(name, self.source.path if self.source else path)

    def warm_up_in_pool(self) -> None:
        self.warm_up()
        # Lazy binding of this unused C function maps linker pages that a job needs.
        os.ctermid()
        if self.packages:
            self.packages.warm_up()

    def prepare_batch(self) -> None:
        os.dup2(fd := os.open(STDIN, os.O_RDONLY), 0)
        os.close(fd)
        self.buffer_output()

    def buffer_output(self) -> None:
        self.buffered_output = self.run_later_helper("buffering")["BufferedOutput"]()
        if self.quick_exit:
            buffer: Any = sys.stdout.buffer
            self.quick_exit.own_files = buffer, getattr(buffer, "raw", None)

    def begin(self, job: dict[str, Any], path: str) -> None:
        self.has_begun = True
        mode = job.get("dialogue")
        source_name = self.source and job.get("source")
        if self.is_warm:
            sys.argv += job["args"]
            sys.orig_argv += job["args"]
        if source_name:
            sys.argv[0] = sys.orig_argv[1] = source_name
        if job["env"] is not None:
            os.environ.clear()
            os.environ.update(job["env"])
        if CONTEXT:
            os.environ.pop("ONCEVM_CONTEXT", None)
        if directory := job.get("cwd"):
            self.move_to(directory)
        in_sandbox = job.get("in_sandbox")
        if job["env"] or job["has_files"] or job["args"] or source_name or in_sandbox:
            self.preloaded.has_job_changes = True
            if self.packages and not self.packages.are_usable():
                start_cold(job, self.json, self.environment)
        if self.source and source_name and not self.source.replace(source_name):
            start_cold(job, self.json, self.environment)
        if self.random:
            self.random.seed(int(job["seed"], 16))
        if in_sandbox:
            self.prepare_for_copies()
        if not self.is_warm and job.get("is_case"):
            self.buffer_output()
        if mode == "Cell" and self.buffered_output:
            self.buffered_output.stop()
        if mode:
            displays = self.load_helper("displays")["Displays"](JOB_DIR)
            figures = self.load_helper("figures")["Figures"](self.preloaded, displays)
            if mode == "Cell":
                cells = self.load_helper("cells")["Cells"]
                last_cell = None if in_sandbox else self.load_helper("last_cell")
                self.preloaded.module("atexit").unregister(self.at_exit)
                if self.packages:
                    self.notebook_imports.enter_notebook()
                make_notebook = self.load_helper("notebook")["Notebook"]
                notebook = make_notebook(self.preloaded, displays, self.run_later_helper)
                if CONTEXT and not bootstrap_external.PathFinder.find_spec("IPython"):
                    notebook.hide_from_libraries()
                cells(notebook, figures, self.write, self.report, self.load_helper).serve(last_cell)
        self.preloaded.has_started = True

        def on_call(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and frame.f_code.co_filename == path:
                sys.setprofile(None)
                if self.source and source_name:
                    self.source.rename(frame.f_code)
                if job["entrypoint"] is not None:
                    arguments = frame.f_code, frame.f_globals, job["entrypoint"]
                    sys.exit(sys.call_tracing(self.run_function, arguments))
                self.main_frame = frame

        sys.setprofile(on_call)

    def move_to(self, directory: str) -> None:
        try:
            os.chdir(directory)
        except OSError as error:
            os._exit(self.fail(type(error).__name__, f"cannot enter {directory}: {error.strerror}"))
        sys.path[0] = os.getcwd()
        self.preloaded.move_to(sys.path[0])

    def prepare_for_copies(self) -> None:
        def make_native(ctypes: Any) -> Any:
            code = self.compiled.get("native_random") or compile_helper("native_random")
            return run_helper(code)["NativeRandom"](ctypes)

        early = self.packages.recorder.generators.values() if self.packages else ()
        generators = self.load_helper("generators")["Generators"](self.preloaded, make_native)
        generators.start([generator for generator, _ in early])

    def load_helper(self, name: str) -> dict[str, Any]:
        # Its imports must not find the program's files.
        script_dir = sys.path.pop(0)
        names = self.run_later_helper(name)
        sys.path.insert(0, script_dir)
        return names

    def run_later_helper(self, name: str) -> dict[str, Any]:
        return run_helper(self.compiled.get(name) or compile_helper(name))

    def run_function(self, code: CodeType, scope: dict[str, Any], entrypoint: str) -> int:
        """Runs the compiled script and then its handler. Returns the exit code."""
        try:
            inputs = self.json.loads(read_and_close(os.open(INPUTS, os.O_RDONLY)))
            exec(code, scope)
            handler: Callable[[Any], Any] | None = scope.get(entrypoint)
            if not callable(handler):
                file = os.path.basename(code.co_filename)
                return self.fail("MissingHandler", f"{file} has no function named {entrypoint!r}")
            result = handler(inputs)
            if hasattr(type(result), "__await__"):
                result = __import__("asyncio").run(wait_for(result))
        except SystemExit:
            raise
        except BaseException as error:
            trace = error.__traceback__
            user_trace = trace
            while trace:
                if trace.tb_frame.f_code.co_filename == run_file:
                    user_trace = trace.tb_next
                trace = trace.tb_next
            setattr(sys, LAST_ERROR, error.with_traceback(user_trace))
            sys.excepthook(type(error), error, user_trace)
            return 1
        try:
            text = self.encode(result)
        except Exception as error:
            return self.fail("InvalidResult", f"the result is not JSON: {error}")
        self.write(RESULT, text)
        self.function_succeeded = True
        return 0

    def encode(self, result: object) -> str:
        options = {"allow_nan": False, "separators": (",", ":")}
        try:
            return str(self.json.dumps(result, **options))
        except TypeError:
            results = run_helper(self.compiled.get("results") or compile_helper("results"))
            return str(self.json.dumps(results["to_plain"](result), **options))

    def fail(self, kind: str, message: str) -> int:
        print(f"{kind}: {message}", file=sys.stderr)
        self.report(kind, message, "")
        return 1

    def at_exit(self) -> None:
        if not (IS_KNOWN or self.has_begun):
            give_up("it ran the file without a loader")
        has_imported_ast = "ast" in sys.modules
        has_succeeded = self.function_succeeded or self.has_returned()
        if not has_succeeded:
            self.report_uncaught()
        self.main_frame = None
        if self.quick_exit:
            self.quick_exit.attempt(has_succeeded)
        else:
            self.preloaded.close()
        if self.buffered_output:
            self.buffered_output.stop()
        # Python 3.12 never frees that module, nor what it imports, and so skips some finalizers.
        if sys.version_info[:2] == (3, 12) and not has_imported_ast:
            if ast := sys.modules.get("ast") or self.preloaded.module("ast"):
                vars(ast).clear()

    def has_returned(self) -> bool:
        frame = self.main_frame
        return frame is not None and frame.f_code.co_code[frame.f_lasti] in self.returns

    def report_uncaught(self) -> None:
        error = getattr(sys, LAST_ERROR, None)
        if not isinstance(error, BaseException):
            return
        # Test runners and consoles set it to errors that they have caught.
        trace = error.__traceback__
        if self.main_frame and not (trace and trace.tb_frame is self.main_frame):
            return
        # Formatting the error calls the program's `__str__` again, so its output is suppressed.
        streams = {name: it for name, it in vars(sys).items() if name in ("stdout", "stderr")}
        vars(sys).update(dict.fromkeys(streams))
        try:
            # `traceback` needs this attribute, and the program has already ended.
            vars(self.traceback.collections).setdefault("abc", self.collections_abc)
            summary = self.traceback.TracebackException.from_exception(error, compact=True)
            self.report(type(error).__name__, str(summary), "".join(summary.format()))
        except Exception:
            # The interpreter has printed it, and the program must not see us fail.
            return
        finally:
            vars(sys).update(streams)

    def report(self, kind: str, message: str, trace: str) -> None:
        fields = {
            "type": kind[:200],
            "message": message[:MAX_REPORT_CHARS],
            "traceback": trace[-MAX_REPORT_CHARS:],
        }
        self.write(ERROR, self.json.dumps(fields, ensure_ascii=False))

    def write(self, path: str, text: str) -> None:
        if os.getpid() != self.pid:
            return
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        rest = memoryview(text.encode(errors="replace"))
        while rest:
            rest = rest[os.write(fd, rest) :]
        os.close(fd)


def resident_kib() -> int:
    return int(read_and_close(os.open("/proc/self/statm", os.O_RDONLY)).split()[1]) * 4


def read_job(base_kib: int, warm_up: Callable[[], None], prepare_batch: Callable[[], None]) -> str:
    os.write(READY_FD, b"%d" % base_kib if base_kib else b".")
    os.close(READY_FD)
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(JOB_FD, 32_768) or os._exit(1)
        if line == b"\n":
            line = b""
            warm_up()
        elif line.lstrip() == b"batch\n":
            line = b""
            prepare_batch()
    os.close(JOB_FD)
    return line.decode()


def start_cold(job: dict[str, Any], json: Any, environment: dict[str, str]) -> NoReturn:
    """Replaces this interpreter with a new one for the same job."""
    description = open_memory_file()
    os.pwrite(description, f"{json.dumps(job)}\n".encode(), 0)
    # Move both out of the way first, in case they have each other's target numbers.
    devnull = os.open(os.devnull, os.O_WRONLY)
    for end, fd in (os.dup2(description, 10), JOB_FD), (os.dup2(devnull, 11), READY_FD):
        os.dup2(end, fd)
        os.close(end)
    env = {**environment, "ONCEVM_RUNNER": "cold"}
    directories = os.path.dirname(run_file), env.get("PYTHONPATH")
    env["PYTHONPATH"] = ":".join(filter(None, directories))
    script = os.devnull if job.get("dialogue") == "Cell" else job.get("source", sys.argv[0])
    os.execve(sys.executable, [sys.orig_argv[0], script, *job["args"]], env)


def open_memory_file() -> int:
    # conda's builds have no `os.memfd_create`.
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


def give_up(reason: str) -> NoReturn:
    version = sys.version.split()[0]
    os.write(2, f"oncevm: the runner does not work on Python {version}: {reason}\n".encode())
    os._exit(1)


def compile_helper(name: str) -> CodeType:
    path = f"{os.path.dirname(run_file)}/{name}.py"
    source = read_and_close(os.open(path, os.O_RDONLY))
    # The helper inherits this flag from us, and the statement would import a module.
    return compile(source.replace(b"from __future__ import annotations", b""), path, "exec")


def run_helper(code: CodeType) -> dict[str, Any]:
    """Returns the helper's globals. It is not a module, so a program cannot import it."""
    names: dict[str, Any] = {"__name__": "oncevm"}
    exec(code, names)
    return names


def helper(name: str) -> dict[str, Any]:
    return run_helper(compile_helper(name))


async def wait_for(awaitable: Any) -> Any:
    return await awaitable


def read_and_close(fd: int) -> bytes:
    # Most files are short, and asking for the size would cost another system call.
    data = os.read(fd, SHORT_FILE_BYTES)
    if len(data) == SHORT_FILE_BYTES:
        data += os.read(fd, os.fstat(fd).st_size)
    os.close(fd)
    return data


def restore_search_path() -> None:
    """Takes this file's directory out of the search path again."""
    directory = os.path.dirname(run_file)
    sys.path.remove(directory)
    sys.path_importer_cache.pop(directory, None)


def restore_environment() -> None:
    if others := os.environ["PYTHONPATH"].partition(":")[2]:
        os.environ["PYTHONPATH"] = others
    else:
        del os.environ["PYTHONPATH"]


def add_user_site() -> None:
    """`site` skips a directory that is missing, so a job could not import what pip puts there."""
    site = sys.modules["site"]
    if site.USER_SITE in sys.path:
        return
    try:
        os.makedirs(site.USER_SITE)
    except OSError:
        return
    later = [at for at, it in enumerate(sys.path) if it in site.getsitepackages()]
    sys.path.insert(min(later, default=len(sys.path)), site.USER_SITE)


def start() -> None:
    if CONTEXT and sys.hexversion < 0x030A0000:
        give_up("cells need Python 3.10 or later")
    restore_environment()
    is_warm = os.environ.pop("ONCEVM_RUNNER") == "warm"
    imports = os.environ.pop("ONCEVM_IMPORT", "").split()
    if is_warm:
        add_user_site()
    if is_warm and not IS_KNOWN:
        json = __import__("json")
        start_cold(json.loads(read_job(0, lambda: None, lambda: None)), json, dict(os.environ))
    Runner(is_warm, imports)


run_file = __file__
restore_search_path()
sys.modules.pop("__future__", None)
try:
    # A subinterpreter starts with the same search path, and so imports this module too.
    if "ONCEVM_RUNNER" in os.environ:
        start()
except Exception as error:
    # `site` would go on, and run a function or a cell as if it were a script.
    give_up(f"{error!r}\n{__import__('traceback').format_exc()}")
# To `site` this means that there is no such module, and the import system then forgets it.
raise ImportError(name="usercustomize")
