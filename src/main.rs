//! The `oncevm` command.

mod doctor;
mod image;
mod progress;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// The exit code when oncevm itself fails, as opposed to the program that it runs.
const OUR_FAILURE: u8 = 125;

type Failure = Box<dyn std::error::Error>;

/// Runs untrusted code in a fresh microVM that is used once.
#[derive(Parser)]
#[command(version, after_help = "Try: oncevm run python -c 'print(6*7)'")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run code, a file or a request in a fresh VM
    Run(Box<run::Arguments>),
    /// Build, list, inspect or remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Show what this host has, what it lacks, and the command that fixes it
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { OUR_FAILURE } else { 0 });
        }
    };
    let outcome = match arguments.command {
        Command::Run(arguments) => run::execute(*arguments),
        Command::Image(command) => image::execute(command).map(|()| 0),
        Command::Doctor { json } => doctor::execute(json),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        tell(error);
        OUR_FAILURE
    }))
}

/// Says something of our own on standard error, which may be closed.
fn tell(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "oncevm: {message}");
}

/// Prints a line. A reader that has gone away, as `head` does, is no failure.
fn print_line(line: impl std::fmt::Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}
