//! The warm Python runner as the user's program.

use oncevm_executor::Status;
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
    assert_eq!(output(python(code)), "thread\nhook\nfile");
}

#[test]
fn a_traceback_has_the_users_line_and_no_frame_of_ours() {
    for job in [python("\n\n1 / 0"), python("def handler(n):\n\n  1 / n").inputs(json!(0))] {
        let run = ending(Status::Error, job);
        let error = run.error.unwrap();
        assert_eq!((&*error.kind, &*error.message), ("ZeroDivisionError", "division by zero"));
        assert_eq!(error.traceback, run.stderr);
        let frames: Vec<_> = run.stderr.lines().filter(|line| line.contains("File ")).collect();
        assert!(matches!(frames[..], [only] if only.contains("main.py\", line 3")), "{frames:?}");
    }
}

#[test]
fn a_function_gets_inputs_and_gives_a_result() {
    let job = python("def handler(inputs): print('hi'); return inputs['n'] * 2");
    let run = ending(Status::Ok, job.inputs(json!({"n": 21})));
    assert_eq!((run.result, run.stdout.as_str()), (Some(json!(42)), "hi\n"));
}
