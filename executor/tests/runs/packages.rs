//! Packages from registries on loopback, installed and used in real guests.

use std::sync::mpsc::{self, Receiver};
use std::sync::{LazyLock, Mutex};

use oncevm_executor::{
    Attach, Cancel, Error, Executor, Job, Progress, SandboxSpec, Silent, Status,
};
use oncevm_test_support::registry::with_registries;

use crate::support::*;

static ALLOWING: LazyLock<Executor> =
    LazyLock::new(|| Executor::builder().allow_packages(true).start().unwrap());

/// Runs jobs that have `packages` and must succeed, and returns their output.
fn with<const N: usize>(packages: [&str; N]) -> impl Fn(Job) -> String {
    move |job| succeeded(ALLOWING.run(job.packages(packages)).unwrap()).stdout
}

#[test]
#[ignore = "installs packages in VMs"]
fn python_packages_are_preloaded_unless_that_is_observable() {
    with_registries(|_| {
        let output = with(["greeter", "noisy", "sourced", "observers"]);
        let early = "import os, sys
print([it in sys.modules for it in ('greeter', 'noisy', 'crashing')], 'ONCEVM_IMPORT' in os.environ)
import greeter, noisy, sourced
print(sourced.ORIGIN, os.path.exists(greeter.__cached__), os.access(greeter.__file__, os.W_OK))
os.system('greet')";
        let expected = "[False, False, False] False\nnoise\nsource True False\nhello 1.0\n";
        assert_eq!(output(python(early)), expected);

        let dice = "import greeter; print(greeter.dice.random(), greeter.fixed.randrange(100))";
        let throws = [output(python(dice)), output(python(dice))];
        assert_ne!(throws[0], throws[1]);
        assert!(throws.iter().all(|it| it.ends_with(" 17\n")), "{throws:?}");

        let show = "import greeter, words; print(greeter.COLOUR, words.HELLO)";
        assert_eq!(output(python(show).env("GREETER_COLOUR", "red")), "red hello 1.0\n");
        assert_eq!(output(python(show).file("words.py", "HELLO = 'mine'")), "plain mine\n");
        let sets = format!("import os; os.environ.update(GREETER_COLOUR='blue'); {show}");
        assert_eq!(output(python(&sets)), "blue hello 1.0\n");

        // `gc.get_objects` does not list objects from before the snapshot.
        let ordinary = "import gc, os, sys
os.environ['UNREAD'] = sys.argv[0]; sys.path.insert(0, '/tmp'); open('unread', 'w').close()
import greeter, changes, reads_file, reads_module, stamped, drawn
new = [it.__name__ for it in gc.get_objects() if type(it) is type(os)]
print(sorted({'greeter', 'changes', 'reads_file', 'reads_module', 'stamped', 'drawn'} & {*new}))
print(os.environ['CHANGED'])";
        assert_eq!(output(python(ordinary)), "['drawn', 'stamped']\nyes\nexit hook\n");

        let fresh = "import time; start = time.time(); import stamped, stamped_natively, drawn
print(stamped.AT >= start and stamped_natively.AT >= int(start) - 1, drawn.NUMBER)";
        let values = [output(python(fresh)), output(python(fresh))];
        assert!(values[0] != values[1] && values[0].starts_with("True "), "{values:?}");

        let changed = "import json, os, sys
print('CHANGED' in os.environ, hasattr(json, 'patched'), os.path.exists('written'))
open('settings.txt', 'w').write('mine'); os.mkdir('/tmp/a'); open('/tmp/a/optional.py', 'w').close()
import reads_file
os.chdir('/tmp'); sys.argv.append('-v'); sys.path.append('/tmp/a'); json.dumps = len
import reads_cwd, reads_argv, reads_path, reads_module
print(*(it.SEEN for it in (reads_file, reads_cwd, reads_argv, reads_path, reads_module)))";
        assert_eq!(output(python(changed)), "False False False\nmine /tmp ['-v'] True 2\n");

        let spec =
            SandboxSpec::new("python").packages(["greeter", "noisy", "sourced", "observers"]);
        let sandbox = ALLOWING.sandbox(spec).unwrap();
        cell(&sandbox, "import os; os.environ.update(GREETER_COLOUR='green')");
        assert_eq!(cell(&sandbox, show).stdout, "green hello 1.0\n");
    });
}

#[test]
#[ignore = "installs packages in VMs"]
fn npm_packages_serve_both_kinds_of_module() {
    with_registries(|_| {
        let output = with(["greeter", "modern", "noisy", "scripted"]);
        let show = "const it = require('greeter'); console.log(it.hello, it.colour, it.main);";
        let more = "require('noisy'); console.log(require('scripted'), process.env.ONCEVM_IMPORT)";
        let expected = "hello 1.1.0 plain /workspace/main.js\nnoise\nscripted undefined\n";
        assert_eq!(output(job("js", &format!("{show}{more}"))), expected);
        let red = output(job("js", show).env("GREETER_COLOUR", "red"));
        assert_eq!(red, "hello 1.1.0 red /workspace/main.js\n");

        let load = "Object.assign(process.env, { ['GREETER_' + 'COLOUR']: 'blue' });
            const [start, isLoaded] = [Date.now(), 'hasGreeter' in globalThis];
            const { colour, loaded: [time, ...drawn] } = require('greeter');
            console.log(isLoaded, colour, time >= start);
            console.log(drawn.join('\\n'));";
        let loads = [(); 2].map(|()| output(job("js", load)));
        assert_loaded_by_the_program(&loads);

        // Node's own `_compile` is not on the stack of a file that was compiled ahead.
        let compiled = "Object.defineProperty(globalThis, 'hasGreeter', {
              set: () => console.log(new Error().stack.split('\\n')[3].includes('_compile')),
            });
            require('greeter');";
        assert_eq!(output(job("js", compiled)), "false\n");

        let module = "import { kind } from 'modern'; import it from 'greeter';
            export const handler = () => console.log(kind, it.hello)";
        assert_eq!(output(job("js", module).inputs(serde_json::json!(0))), "module hello 1.1.0\n");
        let own = job("js", show).file("node_modules/greeter/index.js", "exports.hello = 'mine'");
        assert_eq!(output(own), "mine undefined undefined\n");
    });
}

#[test]
#[ignore = "installs packages in VMs"]
fn gems_load_when_the_program_requires_them() {
    with_registries(|_| {
        let output = with(["greeter", "noisy"]);
        let show = "p [require('greeter'), require('noisy'), HELLO, COLOUR, ENV['ONCEVM_IMPORT']]";
        let red = output(job("ruby", show).env("GREETER_COLOUR", "red"));
        assert_eq!(red, "noise\n[true, true, \"hello 2.0\", \"red\", nil]\n");

        let load = "ENV.update(%w[GREETER COLOUR].join('_') => 'blue')
            start, is_loaded = Time.now, Object.const_defined?(:HELLO)
            require 'greeter'
            puts [is_loaded, COLOUR, LOADED[0] >= start].join(' '), LOADED[1]";
        assert_loaded_by_the_program(&[(); 2].map(|()| output(job("ruby", load))));

        let compiled = "path = Gem.find_files('words.rb').first
            p RubyVM::InstructionSequence.load_iseq(path).label";
        assert_eq!(output(job("ruby", compiled)), "\"<top (required)>\"\n");
    });
}

/// Each run says whether the package was loaded too soon, its colour and whether its time was
/// fresh, and then lists the random values that it drew.
#[track_caller]
fn assert_loaded_by_the_program([first, second]: &[String; 2]) {
    assert!([first, second].iter().all(|it| it.starts_with("false blue true\n")), "{first}");
    let mut pairs = first.lines().zip(second.lines()).skip(1);
    assert!(pairs.all(|(one, other)| one != other), "{first}{second}");
}

#[test]
#[ignore = "compiles Go"]
fn go_modules_are_compiled_once() {
    with_registries(|_| {
        let code = "package main\nimport (\"os\"; \"example.test/greeter/say\")
            func main() { os.Stdout.WriteString(say.It()) }";
        assert_eq!(with(["example.test/greeter"])(job("go", code)), "hello v1.0.0");
        // The program that was kept for those packages is not this job's.
        let bare = ALLOWING.run(job("go", code)).unwrap();
        assert_eq!(error_kind(&bare), "MissingImport");
    });
}

#[test]
#[ignore = "starts programs"]
fn installing_inside_a_guest_fails_with_a_hint() {
    for (image, line) in [
        ("python", "pip install a"),
        ("python", "python -m pip install a"),
        ("javascript", "npm install a"),
        ("ruby", "gem install a"),
        ("go", "go get example.test/a"),
    ] {
        let run = run_expecting(Status::Error, command(image, line.split(' ')));
        assert!(run.stderr.contains("in the `packages` of the request"), "{}", run.stderr);
    }
}

#[test]
fn waiting_for_packages_can_be_cancelled_and_their_installation_goes_on() {
    /// Cancels at the first download, which it then holds up until it is told to go on.
    struct Gate(Cancel, Mutex<Receiver<()>>);
    impl Progress for Gate {
        fn step(&self, label: &str, _: Option<u64>) {
            if label == "Downloading packages" || label.starts_with("Waiting") {
                self.0.cancel();
                let _ = self.1.lock().unwrap().recv();
            }
        }
        fn advance(&self, _: u64) {}
        fn finish(&self) {}
    }
    with_registries(|_| {
        let gate = || {
            let ((open, opened), cancel) = (mpsc::channel(), Cancel::new().unwrap());
            (Gate(cancel.clone(), opened.into()), cancel, open)
        };
        let job = python("print(1)").packages(["oncevm-absent"]);
        let (progress, cancel, open_first) = gate();
        let outcome = ALLOWING.prepare_for(job.clone(), progress, Some(&cancel));
        assert!(matches!(outcome, Err(Error::Cancelled)), "{outcome:?}");

        // This one waits for the first, which still has the lock.
        let (progress, cancel, open_second) = gate();
        let second = Executor::builder().allow_packages(true).progress(progress).start().unwrap();
        let run = second.run_attached(job.clone(), Attach::new().cancel(&cancel)).unwrap();
        assert_eq!(
            (run.status, Some(run.image)),
            (Status::Cancelled, second.image("python").unwrap().digest)
        );
        drop((open_first, open_second));
        assert_refused(ALLOWING.prepare_for(job, Silent, None), "oncevm-absent");
    });
}
