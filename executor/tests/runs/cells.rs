//! Mode `cell`, and displays.

use std::sync::Mutex;
use std::time::Duration;

use oncevm_executor::{Attach, Job, Mode, Run, Sandbox, SandboxSpec, Status};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn value(sandbox: &Sandbox, code: &str) -> Value {
    succeeded(cell(sandbox, code)).result.unwrap_or(json!("no result"))
}

fn interrupted(sandbox: &Sandbox, code: &str) -> Run {
    sandbox.run_attached(Job::cell(code).wall_time(LONG_TIMEOUT), cancel_on_output()).unwrap()
}

fn shown(run: &Run) -> Vec<(u32, &str, &str, u64)> {
    let all = run.displays.iter();
    all.map(|it| (it.group, &*it.mime, it.text().unwrap_or("bytes"), it.stdout_offset)).collect()
}

/// The source of each test cell in one language.
struct Snippets {
    language: &'static str,
    /// Sets `n` to 20.
    declare: &'static str,
    /// Adds 1 to `n`, and fails on its second line with this type.
    fail: (&'static str, &'static str),
    /// Each adds 1 to `n`, prints, and never ends.
    endless: [&'static str; 2],
    /// Its value has no JSON form, and this text.
    odd: (&'static str, &'static str),
    show: &'static str,
    read_input: &'static str,
    die: &'static str,
}

fn behaves_as_a_notebook(snippets: &Snippets) {
    let Snippets { language, declare, fail, endless, odd, show, read_input, die } = snippets;
    let alone = run(job(language, &format!("\u{feff}{declare}\r\nn * 2 + 2\r\n")).mode(Mode::Cell));
    assert_eq!((alone.status, &alone.result), (Status::Ok, &Some(json!(42))), "{alone:?}");

    let original = sandbox(language);
    value(&original, declare);
    let failed = cell(&original, fail.0);
    assert_eq!((failed.status, failed.exit_code), (Status::Error, Some(1)));
    assert_eq!(error_kind(&failed), fail.1);
    let trace = &failed.error.as_ref().unwrap().traceback;
    assert!(trace.contains("<cell 2>:2") || trace.contains("<cell 2>\", line 2"), "{trace}");
    assert!(!trace.contains("oncevm") && failed.stderr.contains(fail.1), "{failed:?}");
    assert_eq!(error_kind(&cell(&original, "n = = 1")), "SyntaxError");
    for code in endless {
        let run = interrupted(&original, code);
        assert_eq!((run.status, &run.error), (Status::Cancelled, &None), "{run:?}");
    }
    assert_eq!(value(&original, "[n, 'text']"), json!([23, "text"]));
    assert_eq!(value(&original, ""), "no result");
    // Sources and results on both sides of the length up to which they need no file.
    for length in [3996, 3997, 3998, 70_000, 1] {
        let text = format!("é{}", "a".repeat(length - 1));
        assert_eq!(value(&original, &format!("'{text}'")), text);
        assert_eq!(value(&original, "\u{feff}"), "no result");
    }

    let run = cell(&original, odd.0);
    assert_eq!(run.result, Some(json!(odd.1)));
    assert_eq!(shown(&run), [(0, "text/plain", odd.1, 0)]);
    let run = cell(&original, show);
    assert_eq!((&*run.stdout, shown(&run)), ("a\nb\n", vec![(0, "text/html", "<hr>", 2)]));
    for (given, read) in [("first\nleft over", "first"), ("second\n", "second")] {
        let run = run_in(&original, Job::cell(read_input).stdin(given));
        assert_eq!(run.result, Some(json!(read)), "{run:?}");
        assert!((1 << 20..512 << 20).contains(&run.usage.peak_memory_bytes), "{run:?}");
    }
    assert!(original.diff().unwrap().list.is_empty() && original.list("").unwrap().is_empty());

    let copy = original.fork().unwrap();
    value(&original, declare);
    assert_eq!([&original, &copy].map(|it| value(it, "n")), [20, 23]);
    assert_eq!(cell(&copy, die).signal, Some(9));
}

const PYTHON: Snippets = Snippets {
    language: "python",
    declare: "n = 20",
    fail: ("n += 1\n1 / 0", "ZeroDivisionError"),
    endless: [
        "n += 1; print()\nwhile True: pass",
        "n += 1; print(); __import__('time').sleep(999)",
    ],
    odd: ("{1}", "{1}"),
    show: "print('a'); display('<hr>', mime='text/html'); print('b')",
    read_input: "input()",
    die: "import os; os.kill(os.getpid(), 9)",
};

const JAVASCRIPT: Snippets = Snippets {
    language: "javascript",
    declare: "let n = await Promise.resolve(20)",
    fail: ("n += 1\nnull.length", "TypeError"),
    endless: [
        "n += 1; console.log(); for (;;);",
        "n += 1; console.log(); await new Promise(() => {})",
    ],
    odd: ("new Set([1])", "Set(1) { 1 }"),
    show: "console.log('a'); display('<hr>', 'text/html'); console.log('b')",
    read_input: "import fs from 'node:fs'\nconst text = fs.readFileSync(0, 'utf8')\ntext.split('\\n')[0]",
    die: "process.kill(process.pid, 9)",
};

const RUBY: Snippets = Snippets {
    language: "ruby",
    declare: "n = 20",
    fail: ("n += 1\n1 / 0", "ZeroDivisionError"),
    endless: ["n += 1; puts; loop {}", "n += 1; puts; sleep"],
    odd: ("1..2", "1..2"),
    show: "puts 'a'; display '<hr>', 'text/html'; puts 'b'",
    read_input: "STDIN.read.lines.first.chomp",
    die: "Process.kill(9, Process.pid)",
};

#[test]
fn python_cells_keep_their_variables_through_errors_interrupts_and_a_fork() {
    behaves_as_a_notebook(&PYTHON);
}

#[test]
fn a_cell_without_input_gets_none_that_an_earlier_one_left() {
    let (sandbox, read) = (sandbox("python"), "__import__('os').read(0, 1).decode()");
    for given in ["ab", "", "", "cd", ""] {
        let run = run_in(&sandbox, Job::cell(read).stdin(given));
        assert_eq!(run.result, Some(json!(given.get(..1).unwrap_or(""))), "{run:?}");
    }
}

#[test]
fn a_cell_imports_a_projects_module_named_resource() {
    let sandbox = EXECUTOR.sandbox(SandboxSpec::new("python").file("resource.py", "n = 7"));
    assert_eq!(value(&sandbox.unwrap(), "import resource; resource.n"), 7);
}

#[test]
fn javascript_cells_behave_as_a_notebook() {
    behaves_as_a_notebook(&JAVASCRIPT);
}

#[test]
fn being_ready_for_cells_does_not_load_nodes_domains() {
    let code = "console.log('domain' in new (require('events'))())";
    assert_eq!(output(job("javascript", code)), "false\n");
}

#[test]
fn ruby_cells_behave_as_a_notebook() {
    behaves_as_a_notebook(&RUBY);
}

#[test]
#[ignore = "starts interpreters cold"]
fn after_an_interpreter_dies_the_next_cell_gets_a_new_one() {
    for Snippets { language, declare, die, .. } in [PYTHON, JAVASCRIPT, RUBY] {
        let sandbox = sandbox(language);
        value(&sandbox, declare);
        assert_eq!(cell(&sandbox, die).status, Status::Signaled);
        assert!(["NameError", "ReferenceError"].contains(&error_kind(&cell(&sandbox, "n"))));
        value(&sandbox, declare);
        assert_eq!(value(&sandbox, "n"), 20);
    }
}

#[test]
#[ignore = "starts interpreters cold"]
fn scripts_and_commands_run_between_cells_and_the_environment_is_the_sandboxs() {
    let spec = SandboxSpec::new("python").env("PYTHONHASHSEED", "0");
    let sandbox = EXECUTOR.sandbox(spec.file("main.py", "n = 7")).unwrap();
    assert_eq!(value(&sandbox, "import main, sys; sys.flags.hash_randomization"), 0);
    assert_eq!(sandbox.run(python("print(1)")).unwrap().stdout, "1\n");
    stdout_of(&sandbox, "echo 'n = 6' >other.py");
    assert_eq!(value(&sandbox, "import other; main.n * other.n"), 42);
}

#[test]
fn a_timeout_interrupts_a_cell_and_one_that_will_not_stop_is_killed() {
    let sandbox = sandbox("python");
    value(&sandbox, "import signal, time; n = 1");
    let run = sandbox.run(Job::cell("time.sleep(999)").wall_time(Duration::from_secs(1))).unwrap();
    assert_eq!((run.status, error_kind(&run)), (Status::Timeout, "WallTimeLimit"));
    assert_eq!(cell(&sandbox, "raise SystemExit(3)").exit_code, Some(3));
    assert_eq!(value(&sandbox, "n"), 1);

    let run = interrupted(&sandbox, "signal.signal(2, signal.SIG_IGN); print(); time.sleep(999)");
    assert_eq!((run.status, error_kind(&run)), (Status::Cancelled, "InterpreterKilled"));
    assert_eq!(sandbox.ending(), None);
}

const RICH: &str = "
class Table:
    def _repr_html_(self): return '<table>'
    def _repr_png_(self): return b'\\x89PNG'
    def _repr_latex_(self): return None
    def __repr__(self): return 'a table'
print('one')
display(Table(), 5)
print('two')
Table()";

#[test]
fn rich_objects_are_displayed_in_order_with_the_output() {
    let heard = Mutex::new(String::new());
    let attach = Attach::new()
        .on_output(|chunk| *heard.lock().unwrap() += chunk.text)
        .on_display(|forms| *heard.lock().unwrap() += &format!("[{}]", forms.len()));
    let run = EXECUTOR.run_attached(python(RICH).mode(Mode::Cell), attach).unwrap();
    assert_eq!(*heard.lock().unwrap(), "one\n[3][1]two\n[3]", "{run:?}");
    let table = |group, at| {
        let forms = [("image/png", "bytes"), ("text/html", "<table>"), ("text/plain", "a table")];
        forms.map(|(mime, text)| (group, mime, text, at))
    };
    let expected = [&table(0, 4)[..], &[(1, "text/plain", "5", 4)], &table(2, 8)].concat();
    assert_eq!(shown(&run), expected);
    assert_eq!(run.displays[0].bytes, b"\x89PNG");
    assert_eq!(run.result, Some(json!("a table")));
    assert_eq!(json!(run)["displays"][0]["base64"], "iVBORw==");
}

#[test]
fn displays_past_their_cap_are_dropped_and_the_cell_goes_on() {
    let executor = with_ceilings(|it| it.result_bytes = 1000);
    let code = "for size in 600, 600, 1: display('x' * size, mime='text/plain')\n1";
    let run = executor.run(python(code).mode(Mode::Cell)).unwrap();
    assert_eq!((run.displays.len(), run.displays_truncated, run.result), (1, true, Some(json!(1))));
}

#[test]
fn fields_that_a_cell_does_not_support_are_refused_by_name() {
    for (outcome, start) in [
        (EXECUTOR.run(job("bash", "").mode(Mode::Cell)), "mode: image bash"),
        (EXECUTOR.run(python("").mode(Mode::Cell).inputs(json!(1))), "inputs:"),
        (sandbox("python").run(Job::cell("").args(["a"])), "args:"),
    ] {
        assert!(outcome.unwrap_err().to_string().starts_with(start), "{start}");
    }
}

#[test]
#[ignore = "imports pandas and matplotlib"]
fn python_data_has_its_libraries_imported_and_shows_frames_and_figures() {
    let sandbox = sandbox("python-data");
    assert_eq!(value(&sandbox, "import sys; 'numpy' in sys.modules"), false);
    // `gc.get_objects` does not list objects from before the snapshot.
    let are_early = "import gc, matplotlib.pyplot, numpy, pandas
ours = {id(it) for it in (numpy, pandas, matplotlib.pyplot)}
print(ours.isdisjoint(map(id, gc.get_objects())))";
    assert_eq!(cell(&sandbox, are_early).stdout, "True\n");
    let run = cell(&sandbox, "import pandas; frame = pandas.DataFrame({'n': [1, 41]}); frame");
    let [(0, "text/html", html, 0), (0, "text/plain", text, 0)] = shown(&run)[..] else {
        panic!("{run:?}");
    };
    assert!(html.contains("<td>41</td>") && text.ends_with("1  41"), "{run:?}");
    assert_eq!(value(&sandbox, "frame.n.sum()"), 42);

    let plots = "import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt
plt.plot([1, 2]); plt.show(); print('between'); plt.bar([1], [2]);";
    let pictures = |run: Run| {
        assert_eq!((run.status, &*run.stderr), (Status::Ok, ""));
        let pictures = run.displays.iter().filter(|it| it.mime == "image/png");
        assert!(pictures.clone().all(|it| it.bytes.starts_with(b"\x89PNG")));
        pictures.map(|it| it.stdout_offset).collect::<Vec<_>>()
    };
    assert_eq!(pictures(cell(&sandbox, plots)), [0, 8]);
    assert!(cell(&sandbox, "1").displays.is_empty());
    // A script shows only what it asks to.
    assert_eq!(pictures(crate::support::run(job("python-data", plots))), [0]);

    let draw = || output(job("python-data", "import numpy; print(numpy.random.random())"));
    assert_ne!(draw(), draw());

    let saves = "import matplotlib; matplotlib.use('Agg')
import io, matplotlib.pyplot as plt
def saved():
    plt.savefig(file := io.BytesIO(), format='raw', dpi=20)
    return file.getvalue()
plt.plot([1, 2]); before = saved(); plt.show(); print(saved() == before)";
    assert_eq!(output(job("python-data", &format!("{saves}\n{are_early}"))), "True\nTrue\n");

    let seeds = "from numpy.random import *; own, chosen = default_rng(), default_rng(1 << 127)";
    value(&sandbox, seeds);
    let copy = sandbox.fork().unwrap();
    let [ours, theirs] =
        [&sandbox, &copy].map(|it| value(it, "random(), own.random(), chosen.random()"));
    assert_eq!([0, 1, 2].map(|it| ours[it] == theirs[it]), [false, false, true]);
}
