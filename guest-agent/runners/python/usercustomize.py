"""The Python runner.

The agent starts a real `python3 main.py`, and `site` imports this module. It loads what jobs
often need, hides it, and stops the interpreter just before it reads main.py. The snapshot is
taken there. When a job arrives, the interpreter itself goes on to compile and run the file, so
no frame of ours is beneath the program, and it ends as any Python program does.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import CodeType, FrameType, ModuleType
    from typing import Any

    from early_imports import Packages

JOB_FD = 3
READY_FD = 4
INPUTS = "/run/oncevm/job/inputs"
RESULT = "/run/oncevm/job/result"
ERROR = "/run/oncevm/job/error"
LONGEST_REPORT = 16_000
SHORT_FILE_BYTES = 16_384

NEEDED = ["atexit", "gc", "json", "opcode", "traceback"]

# Only modules whose import reads nothing that a job can change, or that `begin` puts right.
PRELOADED = """
    ast re math cmath random string textwrap time datetime calendar collections
    collections.abc itertools functools operator heapq bisect array copy enum typing dataclasses
    contextlib csv decimal fractions statistics struct base64 binascii pathlib pprint signal
    threading queue subprocess tempfile shutil unicodedata urllib.parse
""".split()

REHEARSAL = b"""
def handler(inputs):
    return [f"{key}" for key in inputs if key]
print(1 + 1, "text", handler({"n": 1}), file=sink, flush=True)
"""

# New memory costs a page fault in the guest's kernel, so the snapshot has some mapped already.
MOST_SPARE_BYTES = 28 << 20

# Callbacks of weak references that only take an entry out of a container. The last is `abc`'s.
TIDY_CALLBACKS = {("weakref", "remove"), ("_weakrefset", "_remove"), (None, "_destroy")}

bootstrap: Any = sys.modules["_frozen_importlib"]
bootstrap_external: Any = sys.modules["_frozen_importlib_external"]


class Shelf:
    """Modules that are loaded but not in sys.modules, until a program imports them."""

    def __init__(self, script_folder: str) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.imports: dict[str, list[str]] = {}
        self.taken: set[str] = set()
        self.real_import = bootstrap._find_and_load_unlocked
        self.standard_path = sys.path[:]
        self.standard_finders = sys.meta_path[:]
        self.script_folder = script_folder
        self.script_folder_changed = os.stat(script_folder).st_mtime_ns
        # In a frozen cycle, what was never imported costs nothing when the interpreter ends.
        self.keep = self

    def load(self, names: Iterable[str]) -> None:
        """Imports `names`, and records what each module imports as it loads."""
        loading: list[str] = []
        real_import, real_load = builtins.__import__, bootstrap._load_unlocked

        def load(spec: Any) -> Any:
            self.imports[spec.name] = [spec.parent]
            loading.append(spec.name)
            try:
                return real_load(spec)
            finally:
                loading.pop()

        def record(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = real_import(name, globals, locals, fromlist, level)
            if loading:
                full = name
                if level:
                    full = bootstrap._resolve_name(name, globals["__package__"], level)
                self.imports[loading[-1]] += [full, *(f"{full}.{item}" for item in fromlist or ())]
            return module

        builtins.__import__, bootstrap._load_unlocked = record, load
        try:
            for name in names:
                real_import(name)
        finally:
            builtins.__import__, bootstrap._load_unlocked = real_import, real_load

    def hide(self, visible: set[str]) -> None:
        self.modules = {name: sys.modules[name] for name in sys.modules if name not in visible}
        for name, module in self.modules.items():
            parent, _, child = name.rpartition(".")
            if name in self.imports:
                if getattr(sys.modules.get(parent), child, None) is module:
                    delattr(sys.modules[parent], child)
            elif parent:
                # Its parent put it into sys.modules by hand, as `typing` does with `typing.io`.
                self.imports[parent].append(name)
        for name in self.modules:
            del sys.modules[name]

        real = self.real_import

        def _find_and_load_unlocked(name: str, import_: Any) -> Any:
            return self.take(name) or real(name, import_)

        # Tracebacks and warnings leave out the frames that have importlib's file name.
        code = _find_and_load_unlocked.__code__
        _find_and_load_unlocked.__code__ = code.replace(co_filename=real.__code__.co_filename)
        bootstrap._find_and_load_unlocked = _find_and_load_unlocked

    def close(self) -> None:
        """Lets the interpreter collect the modules, and what the program left in them."""
        bootstrap._find_and_load_unlocked = self.real_import

    def take(self, name: str) -> ModuleType | None:
        """Does what importing `name` would, unless that could load other code than we did."""
        if name not in self.modules:
            return None
        needed: dict[str, ModuleType] = {}
        # A thread holds only the lock of the module that it asked for.
        with bootstrap._ImportLockContext():
            if not self.gather(name, needed) or self.is_shadowed(needed):
                return None
            for each, module in needed.items():
                parent, _, child = each.rpartition(".")
                if parent:
                    setattr(needed.get(parent) or sys.modules[parent], child, module)
            sys.modules.update(needed)
            self.taken.update(needed)
        return self.modules[name]

    def gather(self, name: str, needed: dict[str, ModuleType]) -> bool:
        if name in self.taken:
            # A program that removes it from sys.modules gets a new one from its next import.
            return sys.modules.get(name) is self.modules[name]
        if name in needed or name not in self.modules:
            return True
        needed[name] = self.modules[name]
        if name in sys.modules:
            return False
        is_complete = all(self.gather(other, needed) for other in self.imports.get(name, ()))
        # As in sys.modules, a module comes after those that it imports.
        needed[name] = needed.pop(name)
        return is_complete

    def is_shadowed(self, names: Iterable[str]) -> bool:
        standard = [entry for entry in sys.path if entry in self.standard_path]
        if sys.meta_path != self.standard_finders or standard != self.standard_path:
            return True
        for folder in sys.path[: sys.path.index(standard[-1])]:
            try:
                if folder in standard or (
                    folder == self.script_folder
                    and os.stat(folder).st_mtime_ns == self.script_folder_changed
                ):
                    continue
                if any(entry.partition(".")[0] in names for entry in os.listdir(folder or ".")):
                    return True
            except FileNotFoundError:
                continue
            except (OSError, TypeError, ValueError):
                return True
        return False


class Canary:
    """The first object that is not frozen."""


class QuickExit:
    """Skips taking the interpreter apart, which touches all its memory, if no one could tell."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.gc = sys.modules["gc"]
        weakref, io = sys.modules["weakref"], sys.modules["io"]
        self.weak_reference, self.proxies = weakref.ref, weakref.ProxyTypes
        self.memory_files = io.StringIO, io.BytesIO
        self.generator = sys.modules["types"].GeneratorType
        self.known_modules = set(sys.modules)
        self.old_count, self.last_old = 0, ""
        self.streams = sys.stdout, sys.stderr

    def attempt(self, has_succeeded: bool) -> None:
        # What was frozen is not listed, so these are the program's, unless it froze them too.
        objects = self.gc.get_objects()
        if Canary not in map(type, objects):
            return
        try:
            finalizable = self.find_finalizable(objects)
            must_thaw = not all(map(is_input_file, finalizable))
        except Exception:
            must_thaw = True
        if must_thaw:
            # A frozen object, such as a cache of `typing`, may be all that holds them.
            self.shelf.close()
            self.gc.unfreeze()
        # Another module may have C code that runs at the end.
        elif has_succeeded and not finalizable and self.knows_new_modules():
            self.exit()

    def trust_loaded_modules(self) -> None:
        # Those that are being imported are yet to move to the end, or to go.
        names = [name for name in sys.modules if name not in ("site", "usercustomize")]
        self.known_modules.update(sys.modules)
        self.old_count, self.last_old = len(names), names[-1]

    def knows_new_modules(self) -> bool:
        # Looking at a name writes to its page, and packages bring hundreds. New ones come last.
        names = reversed(sys.modules)
        new = [next(names) for _ in range(len(sys.modules) - self.old_count)]
        is_in_order = next(names, None) == self.last_old
        return self.known_modules.issuperset(new if is_in_order else sys.modules)

    def exit(self) -> None:
        try:
            if (sys.stdout, sys.stderr) == self.streams and not self.gc.callbacks:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)
        except Exception:
            # The interpreter meets the same trouble, and reports it in its own way.
            return

    def find_finalizable(self, objects: list[object]) -> list[object]:
        weak = self.weak_reference, *self.proxies
        kinds = set(map(type, objects))
        suspects = {k for k in kinds if hasattr(k, "__del__") or issubclass(k, weak)}
        return [each for each in objects if type(each) in suspects and not self.is_inert(each)]

    def is_inert(self, suspect: Any) -> bool:
        kind = type(suspect)
        if kind in self.proxies:
            return False
        if kind is self.generator:
            return not suspect.gi_suspended
        if hasattr(kind, "__del__"):
            return kind in self.memory_files or (kind.__module__ == "_io" and suspect.closed)
        callback = suspect.__callback__
        return callback is None or (callback.__module__, callback.__name__) in TIDY_CALLBACKS


class Runner:
    def __init__(self, is_warm: bool, imports: list[str]) -> None:
        visible = set(sys.modules)
        self.pid = os.getpid()
        self.is_warm = is_warm
        self.shelf = Shelf(os.getcwd())
        self.shelf.load(NEEDED + PRELOADED if is_warm else NEEDED)
        self.json, self.traceback = sys.modules["json"], sys.modules["traceback"]
        self.collections_abc = sys.modules["collections.abc"]
        self.random, self.io = sys.modules.get("random"), sys.modules["io"]
        self.main_frame: FrameType | None = None
        self.function_succeeded = False
        codes = sys.modules["opcode"].opmap
        self.returns = {codes["RETURN_VALUE"], codes.get("RETURN_CONST")}
        self.quick_exit = QuickExit(self.shelf) if is_warm else None
        gc, atexit = sys.modules["gc"], sys.modules["atexit"]
        if is_warm:
            self.rehearse()
        self.shelf.hide(visible)
        # Registered first, so it runs after the program's own hooks.
        atexit.register(self.at_exit)
        # These run just before it, so that a tracer that was left on does not see it.
        atexit.register(sys.settrace, None)
        atexit.register(sys.setprofile, None)
        self.packages = self.import_packages(imports) if is_warm and imports else None
        self.compiled = {it: compile_helper(it) for it in ("cells", "displays") if is_warm}
        if is_warm:
            leave_spare_memory()
            # Collections, and the interpreter's end, then leave the snapshot's pages alone.
            gc.collect()
            fill_holes()
            gc.freeze()
            self.canary = Canary()
            # A frozen __main__ would never be collected, nor would the files in it be flushed.
            main = type(sys)("__main__")
            vars(main).update(vars(sys.modules["__main__"]), __annotations__={})
            sys.modules["__main__"] = main
        if self.quick_exit:
            self.quick_exit.trust_loaded_modules()

        # The interpreter makes the script's loader after it opens the file and before it reads it.
        self.loader = bootstrap_external.SourceFileLoader
        bootstrap_external.SourceFileLoader = self.await_job

    def import_packages(self, names: list[str]) -> Packages:
        # Once a package adds a finder, the shelf is passed over, and `random` would load anew.
        helper = run_helper(compile_helper("early_imports"))
        packages: Packages = helper["Packages"](names, self.json, __import__("random"))
        self.source = os.open("main.py", os.O_RDONLY)
        finders = self.shelf.standard_finders
        if sys.meta_path[: len(finders)] == finders:
            finders[:] = sys.meta_path
        return packages

    def rehearse(self) -> None:
        """Runs through the code of a small job, so that the host maps its pages before it comes."""
        job = self.json.loads(self.json.dumps({"seed": "0f" * 32, "args": [1.5, None]}))
        if self.random:
            self.random.seed(int(job["seed"], 16))
        scope = {"sink": self.io.TextIOWrapper(self.io.BytesIO(), "utf-8", write_through=True)}
        code = compile(REHEARSAL, "<rehearsal>", "exec", dont_inherit=True)
        sys.setprofile(lambda *_: sys.setprofile(None))
        exec(code, scope)
        scope.clear()
        if self.quick_exit:
            self.quick_exit.find_finalizable(self.quick_exit.gc.get_objects())

    def await_job(self, name: str, path: str) -> Any:
        if name != "__main__":
            return self.loader(name, path)
        bootstrap_external.SourceFileLoader = self.loader
        os.write(READY_FD, b".")
        os.close(READY_FD)
        line = b""
        while not line.endswith(b"\n"):
            line += os.read(JOB_FD, 32_768) or os._exit(1)
            if line == b"\n":
                line = b""
                self.rehearse()
                if self.packages:
                    self.packages.rehearse("0f" * 32)
        os.close(JOB_FD)
        self.begin(self.json.loads(line.decode()), path)
        return self.loader(name, path)

    def begin(self, job: dict[str, Any], path: str) -> None:
        dialogue = job.get("dialogue")
        if self.packages:
            source = read_and_close(self.source)
            if dialogue == "Cell":
                source = read_and_close(os.open(INPUTS, os.O_RDONLY))
            if not self.packages.suit(job, source):
                self.packages.start_cold(job)
        if self.is_warm:
            sys.argv += job["args"]
            sys.orig_argv += job["args"]
        if job["env"] is not None:
            os.environ.clear()
            os.environ.update(job["env"])
            if self.packages:
                self.packages.restore_variables()
        if self.random:
            self.random.seed(int(job["seed"], 16))
        if self.packages:
            self.packages.reseed(job["seed"])
        if dialogue:
            displays = self.load_helper("displays")["Displays"]()
            if dialogue == "Cell":
                self.load_helper("cells")["Cells"](displays, self.write, self.report).serve()

        def on_call(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and frame.f_code.co_filename == path:
                sys.setprofile(None)
                if job["entrypoint"] is not None:
                    arguments = frame.f_code, frame.f_globals, job["entrypoint"]
                    sys.exit(sys.call_tracing(self.run_function, arguments))
                self.main_frame = frame

        sys.setprofile(on_call)

    def load_helper(self, name: str) -> dict[str, Any]:
        # Its imports must not find the program's files.
        script_folder = sys.path.pop(0)
        names = run_helper(self.compiled.get(name) or compile_helper(name))
        sys.path.insert(0, script_folder)
        return names

    def run_function(self, code: CodeType, scope: dict[str, Any], entrypoint: str) -> int:
        """Runs the compiled script and then its handler. Returns the exit code."""
        try:
            inputs = self.json.loads(read_and_close(os.open(INPUTS, os.O_RDONLY)))
            exec(code, scope)
            handler: Callable[[Any], Any] | None = scope.get(entrypoint)
            if not callable(handler):
                return self.fail("MissingHandler", f"main.py has no function named {entrypoint!r}")
            result = handler(inputs)
            if hasattr(type(result), "__await__"):
                result = __import__("asyncio").run(wait_for(result))
        except SystemExit:
            raise
        except BaseException as error:
            trace = error.__traceback__
            users = trace
            while trace:
                if trace.tb_frame.f_code.co_filename == run_file:
                    users = trace.tb_next
                trace = trace.tb_next
            sys.last_value = error.with_traceback(users)
            sys.excepthook(type(error), error, users)
            return 1
        try:
            text = self.json.dumps(result, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            return self.fail("InvalidResult", f"the result is not JSON: {error}")
        self.write(RESULT, text)
        self.function_succeeded = True
        return 0

    def fail(self, kind: str, message: str) -> int:
        print(f"{kind}: {message}", file=sys.stderr)
        self.report(kind, message, "")
        return 1

    def at_exit(self) -> None:
        has_succeeded = self.function_succeeded or self.has_returned()
        if not has_succeeded:
            self.report_uncaught()
        self.main_frame = None
        if self.quick_exit:
            self.quick_exit.attempt(has_succeeded)

    def has_returned(self) -> bool:
        frame = self.main_frame
        return frame is not None and frame.f_code.co_code[frame.f_lasti] in self.returns

    def report_uncaught(self) -> None:
        error = getattr(sys, "last_value", None)
        if not isinstance(error, BaseException):
            return
        # Test runners and consoles set `last_value` to errors that they have caught.
        trace = error.__traceback__
        if self.main_frame and not (trace and trace.tb_frame is self.main_frame):
            return
        # Describing it runs the program's `__str__` once more, which must not be heard.
        streams = {name: it for name, it in vars(sys).items() if name in ("stdout", "stderr")}
        vars(sys).update(dict.fromkeys(streams))
        try:
            # `traceback` needs it, and the program is past noticing.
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
            "message": message[:LONGEST_REPORT],
            "traceback": trace[-LONGEST_REPORT:],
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


def compile_helper(name: str) -> CodeType:
    path = f"{os.path.dirname(run_file)}/{name}.py"
    source = read_and_close(os.open(path, os.O_RDONLY))
    # It inherits that from this file, and the statement would import a module.
    return compile(source.replace(b"from __future__ import annotations", b""), path, "exec")


def run_helper(code: CodeType) -> dict[str, Any]:
    """Returns its names. It is no module, so a program cannot import it by mistake."""
    names: dict[str, Any] = {"__name__": "oncevm"}
    exec(code, names)
    return names


def leave_spare_memory() -> None:
    spare = min(MOST_SPARE_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    # Python's own allocator serves up to 512 bytes, of which a `bytes` takes 33 for itself.
    small = [bytes(512 - 33) for _ in range(spare * 6 // 7 // 512)]
    large = [bytearray(b".") * 65_536 for _ in range(spare // 7 // 65_536)]
    # An allocator gives memory back only when nothing after it, or in its arena, is in use.
    anchors: list[object] = [*small[::500], large[-1]]
    # The collector cannot see a cycle through code, so not even the interpreter's end frees them.
    anchors.append(leave_spare_memory.__code__.replace(co_consts=(anchors,)))


def fill_holes() -> None:
    """Uses up the free blocks among old objects, so that a job's new ones share few pages."""
    plugs: list[object] = []
    for size in range(48, 513, 16):
        in_a_row = last = 0
        while in_a_row < 24:
            plugs.append(bytes(size - 33))
            in_a_row = in_a_row + 1 if id(plugs[-1]) - last == size else 0
            last = id(plugs[-1])
    plugs.append(fill_holes.__code__.replace(co_consts=(plugs,)))


async def wait_for(awaitable: Any) -> Any:
    return await awaitable


def is_input_file(value: Any) -> bool:
    return type(value).__module__ == "_io" and not value.writable()


def read_and_close(fd: int) -> bytes:
    # Most files are short, and asking for the size would cost another system call.
    data = os.read(fd, SHORT_FILE_BYTES)
    if len(data) == SHORT_FILE_BYTES:
        data += os.read(fd, os.fstat(fd).st_size)
    os.close(fd)
    return data


def leave_no_trace() -> None:
    """Takes this file's folder out of the search path again."""
    folder = os.path.dirname(run_file)
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    if others := os.environ["PYTHONPATH"].partition(":")[2]:
        os.environ["PYTHONPATH"] = others
    else:
        del os.environ["PYTHONPATH"]


run_file = __file__
leave_no_trace()
sys.modules.pop("__future__", None)
Runner(os.environ.pop("ONCEVM_RUNNER") == "warm", os.environ.pop("ONCEVM_IMPORT", "").split())
# To `site` this means that there is no such module, and the import system then forgets it.
raise ImportError(name="usercustomize")
