//! Mode `function`, and the errors that each language reports.

use oncevm_executor::{Mode, Status};
use serde_json::{Value, json};

use crate::support::*;

struct Samples {
    language: &'static str,
    /// Returns its argument.
    identity: &'static str,
    /// A function `twice`, which is async where the language has that.
    twice: &'static str,
    /// Each with the type of its error.
    mistakes: &'static [(&'static str, &'static str)],
    /// Fails on line 3: at the top level, and in a handler.
    on_line_3: [&'static str; 2],
}

const PYTHON: Samples = Samples {
    language: "python",
    identity: "def handler(inputs): return inputs",
    twice: "def twice(n): print('hi'); return n * 2",
    mistakes: &[
        ("def handler(:", "SyntaxError"),
        ("import no_such_module", "ModuleNotFoundError"),
        ("handler = 1", "MissingHandler"),
        ("def handler(_): return float('nan')", "InvalidResult"),
        ("def handler(_): return b'bytes'", "InvalidResult"),
        ("def handler(_): exit(0)", "MissingResult"),
    ],
    on_line_3: ["\n\n1 / 0", "def handler(n):\n\n  1 / 0"],
};

const JAVASCRIPT: Samples = Samples {
    language: "javascript",
    identity: "function handler(inputs) { return inputs }",
    twice: "export async function twice(n) { console.log('hi'); return (await n) * 2 }",
    mistakes: &[
        ("function handler( {", "SyntaxError"),
        ("require('no-such-module')", "ModuleNotFoundError"),
        ("const other = 1", "MissingHandler"),
        ("exports.handler = () => NaN", "InvalidResult"),
        ("exports.handler = () => process.exit(0)", "MissingResult"),
    ],
    on_line_3: ["\n\n1n / 0n", "exports.handler = () => {\n\n  1n / 0n }"],
};

const RUBY: Samples = Samples {
    language: "ruby",
    identity: "def handler(inputs) = inputs",
    twice: "def twice(n)\n  puts 'hi'\n  n * 2\nend",
    mistakes: &[
        ("def handler(", "SyntaxError"),
        ("require 'no_such_library'", "LoadError"),
        ("other = 1", "MissingHandler"),
        ("def handler(_) = Float::NAN", "InvalidResult"),
        ("class Date; end; def handler(_) = Date.new", "InvalidResult"),
        ("def handler(_) = exit(0)", "MissingResult"),
    ],
    on_line_3: ["\n\n1 / 0", "def handler(n)\n\n  1 / 0\nend"],
};

macro_rules! in_language {
    ($language:ident, $samples:ident) => {
        mod $language {
            #[test]
            fn inputs_go_in_and_the_result_comes_out() {
                super::inputs_go_in_and_the_result_comes_out(&super::$samples);
            }

            #[test]
            fn each_mistake_has_its_own_error() {
                super::each_mistake_has_its_own_error(&super::$samples);
            }

            #[test]
            fn a_traceback_has_the_users_line_and_no_frame_of_ours() {
                super::a_traceback_has_the_users_line_and_no_frame_of_ours(&super::$samples);
            }
        }
    };
}

in_language!(python, PYTHON);
in_language!(javascript, JAVASCRIPT);
in_language!(ruby, RUBY);

fn inputs_go_in_and_the_result_comes_out(samples: &Samples) {
    let inputs = json!({"z": [i64::MIN, u64::MAX, 0.1, null, true], "é☕\n": {"": "\0\"\\"}});
    let identity = job(samples.language, samples.identity);
    let run = run_expecting(Status::Ok, identity.clone().inputs(inputs.clone()));
    assert_eq!((run.result, run.stdout.as_str()), (Some(inputs), ""));

    let run = run_expecting(Status::Ok, identity.mode(Mode::Function));
    assert_eq!(run.result, Some(Value::Null));

    let twice = job(samples.language, samples.twice).entrypoint("twice").inputs(json!(21));
    let run = run_expecting(Status::Ok, twice);
    assert_eq!((run.result, run.stdout.as_str()), (Some(json!(42)), "hi\n"));
}

fn each_mistake_has_its_own_error(samples: &Samples) {
    for (code, kind) in samples.mistakes {
        let run = run_expecting(Status::Error, job(samples.language, code).inputs(json!(1)));
        assert_eq!((error_kind(&run), &run.result), (*kind, &None), "{code}");
    }
}

fn a_traceback_has_the_users_line_and_no_frame_of_ours(samples: &Samples) {
    let [script, function] = samples.on_line_3.map(|code| job(samples.language, code));
    for job in [script, function.inputs(json!(1))] {
        let run = run_expecting(Status::Error, job);
        let error = run.error.unwrap();
        assert!(error.message.contains(" by "), "{error:?}");
        for text in [&error.traceback, &run.stderr] {
            let has_line = ["py\", line 3", "js:3", "rb:3"].iter().any(|it| text.contains(it));
            assert!(has_line && !text.contains("oncevm"), "{text}");
        }
    }
}

#[test]
#[ignore = "imports asyncio"]
fn an_async_python_handler_is_awaited() {
    let code = "import asyncio\nasync def handler(n): return await asyncio.sleep(0, n + 1)";
    assert_eq!(run_expecting(Status::Ok, python(code).inputs(json!(1))).result, Some(json!(2)));
}

#[test]
#[ignore = "loads libraries"]
fn a_ruby_result_may_hold_times_decimals_and_records() {
    let code = "require 'bigdecimal'; require 'date'
        def handler(_) = [
          Time.utc(2020, 1, 2, 3, 4), Time.at(0, 120, :millisecond, in: '+09:00'),
          DateTime.new(2020, 1, 2, 3, 4, 5), {Date.new(2020, 2, 29) => BigDecimal('1e-20')},
          Struct.new(:x).new(Data.define(:y).new(nil))]";
    let expected = json!([
        "2020-01-02T03:04:00Z",
        "1970-01-01T09:00:00.120+09:00",
        "2020-01-02T03:04:05+00:00",
        {"2020-02-29": "0.00000000000000000001"},
        {"x": {"y": null}},
    ]);
    let run = run_expecting(Status::Ok, job("ruby", code).inputs(json!(0)));
    assert_eq!(run.result, Some(expected));
}

#[test]
fn bash_reads_and_writes_files() {
    let function = |code| job("bash", code).inputs(json!({"n": 21}));
    let wrap = function(r#"read -r x <"$ONCEVM_INPUTS"; echo "[$x]" >"$ONCEVM_RESULT""#);
    let run = run_expecting(Status::Ok, wrap);
    assert_eq!(run.result, Some(json!([{"n": 21}])));
    let not_json = run_expecting(Status::Error, function(r#"echo '{' >"$ONCEVM_RESULT""#));
    assert_eq!(error_kind(&not_json), "InvalidResult");
}

#[test]
fn a_result_past_its_ceiling_is_refused_and_big_integers_stay_exact() {
    let executor = with_ceilings(|it| it.result_bytes = 100);
    let power = |n: u32| python("def handler(n): return 10 ** n").inputs(json!(n));
    let fits = executor.run(power(99)).unwrap();
    assert_eq!(fits.result_json().unwrap(), format!("1{}", "0".repeat(99)));
    let large = executor.run(power(100)).unwrap();
    assert_eq!((large.status, error_kind(&large)), (Status::LimitExceeded, "ResultTooLarge"));
}

#[test]
fn a_command_gets_its_arguments_as_they_are() {
    let job = command("bash", ["printf", "[%s]", "a b", "$HOME;", ""]);
    assert_eq!(output(job), "[a b][$HOME;][]");
}
