use std::io::Write;
use std::process::{Command, Stdio};

pub(crate) fn oncevm(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oncevm"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }

    #[track_caller]
    pub(crate) fn assert(&self, code: i32, stdout: &str) {
        assert_eq!((self.code, self.stdout.as_str()), (code, stdout), "{self:?}");
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, cause: &str) {
        self.assert(125, "");
        assert!(self.stderr.contains(cause), "{self:?}");
    }
}

pub(crate) fn finish(command: &mut Command, input: &str) -> Finished {
    let mut child = command.spawn().unwrap();
    // A refusal may come before the input is read.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let code = output.status.code().unwrap();
    Finished { code, stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub(crate) fn call(arguments: &[&str]) -> Finished {
    finish(&mut oncevm(arguments), "")
}
