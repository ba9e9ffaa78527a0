use std::io::Read;
use std::process::{Child, Command, Stdio};

pub(crate) use oncevm_test_support::command::{Finished, finish};
use oncevm_test_support::processes::{children, status, workers};
pub(crate) use oncevm_test_support::{exclusive, wait_until};

pub(crate) const ONCEVM: &str = env!("CARGO_BIN_EXE_oncevm");

/// Its first thread can be a zombie while another still holds its sockets open.
pub(crate) fn has_ended(pid: u32) -> bool {
    status(pid, "State").is_none_or(|state| state.starts_with('Z'))
        && status(pid, "Threads").is_none_or(|count| count == "1")
}

/// `oncevm run` with a guest that has printed, and now waits for the end of its input.
pub(crate) struct Running {
    pub(crate) command: Child,
    pub(crate) launcher: u32,
    pub(crate) worker: u32,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let code = "import os; os.write(1, b'.'); os.read(0, 1)";
        command.args(["run", "python", "-t", "10m", "-c", code]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut command = command.env("SECRET", "not for workers").spawn().unwrap();
        if command.stdout.as_mut().unwrap().read_exact(&mut [0]).is_err() {
            panic!("{:?}", command.wait_with_output());
        }
        let (launcher, worker) = (children(command.id())[0], workers(command.id())[0]);
        Self { command, launcher, worker }
    }

    /// The exit code and standard error.
    pub(crate) fn finish(self) -> (Option<i32>, String) {
        let output = self.command.wait_with_output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }
}
