//! The `oncevm` command.

mod completions;
mod doctor;
mod grants;
mod image;
mod mcp;
mod progress;
mod publish;
mod run;
mod serve;
mod shell;
mod surface;
mod warnings;
mod workbench;
mod write_back;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use oncevm_server::{read_file, set};

/// The exit code when oncevm itself fails, as opposed to the program that it runs.
const OUR_FAILURE: u8 = 125;

type Failure = Box<dyn std::error::Error>;

const EXAMPLES: &str = "\
Examples:
  oncevm run python -c 'print(6*7)'
  oncevm shell python --dir .
  oncevm serve
  oncevm doctor

Each command has more: oncevm run --help";

/// Runs untrusted code in a fresh microVM that is used once.
#[derive(Parser)]
#[command(name = "oncevm", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run code, a file or a request in a fresh VM
    Run(Box<run::Arguments>),
    /// Open a terminal in a sandbox
    Shell(Box<shell::Arguments>),
    /// Serve runs and sandboxes over HTTP
    Serve(serve::Arguments),
    /// Serve tools to a model, by the Model Context Protocol on standard input and output
    Mcp(mcp::Arguments),
    /// Make a bearer token for a tenant of the service, and print it with its hash
    #[command(after_help = "Example:\n  oncevm token")]
    Token,
    /// Build, list, inspect, export, import, remove or prune images
    #[command(subcommand, after_help = image::EXAMPLES)]
    Image(image::Command),
    /// Show what this host has, what it lacks, and the command that fixes it
    #[command(after_help = "Examples:\n  oncevm doctor\n  oncevm doctor --json")]
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List everything that a guest can reach, and the system calls of its worker
    #[command(after_help = "Examples:\n  oncevm surface\n  oncevm surface --json")]
    Surface {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes this command's words in a shell
    Completions(completions::Arguments),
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
        Command::Shell(arguments) => shell::execute(&arguments),
        Command::Serve(arguments) => serve::execute(arguments).map(|()| 0),
        Command::Mcp(arguments) => mcp::execute(arguments).map(|()| 0),
        Command::Completions(arguments) => completions::execute(&arguments).map(|()| 0),
        Command::Token => serve::print_new_token().map(|()| 0),
        Command::Image(command) => image::execute(command).map(|()| 0),
        Command::Doctor { json } => doctor::execute(json),
        Command::Surface { json } => surface::execute(json).map(|()| 0),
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
