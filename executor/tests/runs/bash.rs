//! The bash image and its warm runner.

use oncevm_executor::Status;
use serde_json::json;

use crate::support::*;

/// A warm bash was started before its job's arguments were known.
const SAY_HOW_STARTED: &str = r#"mapfile -d '' words </proc/$$/cmdline; echo "${words[*]}""#;

#[test]
fn a_warm_script_gets_its_name_arguments_and_variables() {
    let script = format!(r#"{SAY_HOW_STARTED}; printf '[%s]' "$0" "$@" "$TEXT" "${{#TEXT}}""#);
    let (long, odd) = ("x".repeat(10_000), "\"\\\u{1}\n]☕");
    let job = job("bash", &script).file("main.sh", "theirs").args(["", &long, odd]);
    assert_eq!(
        output(job.env("TEXT", odd).env("LC_ALL", "C")),
        format!("bash main.sh\n[_oncevm_main.sh][][{long}][{odd}][{odd}][8]")
    );
}

#[test]
fn a_function_knows_its_entrypoint_and_sees_nothing_of_the_runner() {
    let script = r#"echo "\"$ONCEVM_ENTRYPOINT\"" >"$ONCEVM_RESULT"
        [[ -e /proc/$$/fd/3 || -e /proc/$$/fd/4 ]]; echo $? ${!LD_*} ${!ONCEVM_RUN*}"#;
    let run = run_expecting(Status::Ok, job("bash", script).entrypoint("twice").inputs(json!(1)));
    assert_eq!((run.result, run.stdout.as_str()), (Some(json!("twice")), "1\n"));
}

#[test]
#[ignore = "starts cold"]
fn a_script_in_a_sandbox_reads_its_own_startup_file() {
    let sandbox = sandbox("bash");
    stdout_of(&sandbox, "echo 'echo startup' >startup");
    let script = format!("{SAY_HOW_STARTED}; echo $BASH_ENV ${{!LD_*}}");
    let run = run_in(&sandbox, job("bash", &script).args(["a"]).env("BASH_ENV", "./startup"));
    assert_eq!(succeeded(run).stdout, "startup\nbash _oncevm_main.sh a\n./startup\n");
}

#[test]
#[ignore = "starts programs"]
fn the_image_has_archivers_file_patch_and_git() {
    let script = "set -e; echo old >a; zip -q a.zip a; unzip -p a.zip | xz | unxz; file -b a
        git init -q; git add a; echo new >a; git diff >change; patch -R -p1 <change; cat a";
    assert_eq!(output(job("bash", script)), "old\nASCII text\npatching file a\nold\n");
}
