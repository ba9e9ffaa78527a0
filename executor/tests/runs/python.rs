//! The warm Python runner as the user's program.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use oncevm_executor::{Executor, Job, Mode, Sandbox, Status};
use serde_json::json;

use crate::support::*;

#[test]
fn the_program_is_main_with_its_arguments_and_environment() {
    let code = "import os, sys\n\
                print(__name__, __file__, sys.argv, sys.path[0], os.environ['A'])\n\
                print(sys._getframe().f_back, 'json' in sys.modules)";
    assert_eq!(
        output(python(code).args(["a b", "-c"]).env("A", "é")),
        "__main__ /workspace/main.py ['main.py', 'a b', '-c'] /workspace é\nNone False\n"
    );
}

#[test]
fn threads_and_exit_hooks_finish_and_open_files_are_flushed() {
    let code = "import atexit, threading, time\n\
                unflushed = open(1, 'w', closefd=False)\n\
                unflushed.write('file')\n\
                atexit.register(print, 'hook')\n\
                threading.Thread(target=lambda: (time.sleep(0.2), print('thread'))).start()";
    for mode in [Mode::Script, Mode::Cell] {
        assert_eq!(output(python(code).mode(mode)), "thread\nhook\nfile", "{mode:?}");
    }
}

#[test]
fn an_empty_source_stays_empty() {
    let size = command("python", ["wc", "-c", "main.py"]).code("");
    assert_eq!(output(size), "0 main.py\n");
}

#[test]
fn a_warm_up_in_the_pool_leaves_no_trace() {
    let code = "import gc, sys\n\
                print(sorted(sys.modules), sorted(globals()), sys.getprofile(), sys.exc_info())\n\
                print(sorted(type(each).__name__ for each in gc.get_objects()))";
    let pooled = Executor::builder().warm("python", 1).start().unwrap();
    assert_eq!(pooled.run(python(code)).unwrap().stdout, output(python(code)));
}

/// A job whose source is not main.py, since that is one of its files.
fn beside_main(code: &str) -> Job {
    python(code).file("main.py", "n = 7\n# Not the source.\n")
}

#[test]
fn a_source_beside_the_users_main_runs_warm_under_its_own_name() {
    let code = "import gc, sys, main\n\
                print(__file__, __loader__.path, sys.argv, sys.orig_argv, sys._getframe().f_back)\n\
                print((lambda: 0).__code__.co_filename, main.n, gc.get_freeze_count() > 1000)";
    let path = "/workspace/_oncevm_main.py";
    let arguments = "['_oncevm_main.py', 'a'] ['python3', '_oncevm_main.py', 'a']";
    assert_eq!(
        output(beside_main(code).args(["a"])),
        format!("{path} {path} {arguments} None\n{path} 7 True\n")
    );
    let function = beside_main("import main\ndef handler(n): return n * main.n").inputs(json!(6));
    assert_eq!(run_expecting(Status::Ok, function).result, Some(json!(42)));
}

#[test]
fn errors_and_warnings_quote_the_source_and_not_the_users_main() {
    for (code, kind, line) in
        [("1 is 1\n1 / 0", "ZeroDivisionError", "1 / 0"), ("\nn = = 1", "SyntaxError", "n = = 1")]
    {
        let run = run_expecting(Status::Error, beside_main(code));
        assert_eq!(error_kind(&run), kind);
        for text in [&run.stderr, &run.error.as_ref().unwrap().traceback] {
            assert!(text.contains("\"/workspace/_oncevm_main.py\", line 2"), "{text}");
            assert!(text.contains(line) && !text.contains("/main.py"), "{text}");
        }
        let warnings = run.stderr.matches("_oncevm_main.py:1: SyntaxWarning").count();
        assert_eq!(warnings, code.matches(" is ").count(), "{}", run.stderr);
    }
}

#[test]
fn a_patch_reaches_a_preloaded_module_that_is_imported_after_it() {
    let code = "import gc, math\n\
                math.floor = abs\n\
                import bisect, random\n\
                print(random._floor is abs)\n\
                print(any(each is bisect for each in gc.get_objects()))";
    assert_eq!(output(python(code)), "True\nFalse\n");
}

/// The main thread does not take the signal, so only the native handler can serve the other one.
const GENERATORS: &str = "
import os, random, signal, ssl, tempfile, threading, time
own, chosen, restored = random.Random(), random.Random(1), random.Random()
restored.setstate(chosen.getstate())
def draw():
    names = tempfile._get_candidate_names()
    return [random.random(), own.random(), next(names), ssl.RAND_bytes(16).hex()]
def wait_and_draw():
    while not os.path.exists('go'): time.sleep(0.2)
    with open('partial', 'w') as file: print(*draw(), file=file)
    os.rename('partial', 'drawn')
draw(), own.gauss()
threading.Thread(target=wait_and_draw).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG]);";

#[test]
#[ignore = "saves a VM"]
fn copies_draw_their_own_numbers_on_every_thread_unless_a_seed_was_chosen() {
    let value = |it: &Sandbox, code| succeeded(cell(it, code)).result.unwrap_or_default();
    let original = sandbox("python");
    value(&original, GENERATORS);
    let checkpoint = original.checkpoint().unwrap();
    let mut drawn = HashSet::new();
    for copy in [(); 2].map(|()| checkpoint.start().unwrap()) {
        let in_thread =
            stdout_of(&copy, "touch go; until [ -e drawn ]; do sleep 0.2; done; cat drawn");
        drawn.extend(in_thread.split_whitespace().map(str::to_owned));
        drawn.insert(value(&copy, "own.gauss()").to_string());
        assert_eq!(value(&copy, "chosen.randrange(100), restored.randrange(100)"), json!([17, 17]));
    }
    assert_eq!(drawn.len(), 10, "{drawn:?}");

    value(&original, "signal.pthread_sigmask(signal.SIG_SETMASK, []); random.seed(1)");
    assert_eq!(value(&original.fork().unwrap(), "random.randrange(100)"), 17);
}

#[test]
fn a_display_between_cells_comes_with_the_next() {
    let code = "import os, threading, time
def show():
    while not os.path.exists('go'): time.sleep(0.2)
    display('late', mime='text/plain'); open('shown', 'w').close()
threading.Thread(target=show).start()";
    let sandbox = sandbox("python");
    assert!(cell(&sandbox, code).displays.is_empty());
    sandbox.write_file("go", &b""[..]).unwrap();
    let deadline = Instant::now() + LONG_TIMEOUT;
    while sandbox.read_file("shown").is_err() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(200));
    }
    let run = cell(&sandbox, "");
    assert_eq!(run.displays.iter().map(|it| it.text()).collect::<Vec<_>>(), [Some("late")]);
}

#[test]
#[ignore = "runs pip"]
fn what_pip_installs_can_be_imported_and_run_at_once() {
    let code = r#"import subprocess, zipfile
with zipfile.ZipFile('/tmp/hello-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('hello.py', 'def main(): print("hello")')
    for name, text in {
        'METADATA': 'Metadata-Version: 2.1\nName: hello\nVersion: 1\nRequires-Dist: ipython',
        'WHEEL': 'Wheel-Version: 1.0\nRoot-Is-Purelib: true',
        'entry_points.txt': '[console_scripts]\nsay-hello = hello:main',
        'RECORD': '',
    }.items():
        wheel.writestr(f'hello-1.dist-info/{name}', text)
subprocess.run(['pip', 'install', '-q', wheel.filename], check=True)
import hello
hello.main()
subprocess.run(['say-hello'])"#;
    let run = run_expecting(Status::Ok, python(code));
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("hello\nhello\n", ""));
}
