//! The warm Python runner as the user's program.

use oncevm_executor::{Executor, Job};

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
fn an_empty_source_stays_empty() {
    let size = Job::command("python", ["wc", "-c", "main.py"]).code("").wall_time(AMPLE);
    assert_eq!(output(size), "0 main.py\n");
}

#[test]
fn a_rehearsal_in_the_pool_leaves_no_trace() {
    let code = "import gc, sys\n\
                print(sorted(sys.modules), sorted(globals()), sys.getprofile(), sys.exc_info())\n\
                print(sorted(type(each).__name__ for each in gc.get_objects()))";
    let pooled = Executor::builder().warm("python", 1).start().unwrap();
    assert_eq!(pooled.run(python(code)).unwrap().stdout, output(python(code)));
}
