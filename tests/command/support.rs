use std::process::{Command, Stdio};

pub(crate) use oncevm_test_support::command::{Finished, finish};
pub(crate) use oncevm_test_support::succeed;

pub(crate) const ONCEVM: &str = env!("CARGO_BIN_EXE_oncevm");

pub(crate) fn oncevm(arguments: &[&str]) -> Command {
    let mut command = Command::new(ONCEVM);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn call(arguments: &[&str]) -> Finished {
    finish(&mut oncevm(arguments), "")
}
