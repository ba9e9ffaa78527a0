//! The `oncevm` command.

mod completions;
mod doctor;
mod exit_code;
mod grants;
mod image;
mod judge;
mod limits;
mod machine;
mod mcp;
mod output;
mod parse;
mod prepare;
mod progress;
mod publish;
mod run;
mod saved;
mod serve;
mod shell;
mod surface;
mod warnings;
mod workspace;
mod write_back;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use oncevm_server::error_message;

use crate::exit_code::INTERNAL_ERROR;
use crate::output::notify;

const EXAMPLES: &str = "\
Examples:
  oncevm run python -c 'print(6*7)'
  oncevm judge solution.cpp --cases tests
  oncevm shell python --dir .
  oncevm serve
  oncevm doctor

Each command has its own examples: oncevm run --help";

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
    /// Run a program on test cases, each in a fresh VM, and judge its answers
    Judge(Box<judge::Arguments>),
    /// Open a terminal in a sandbox
    Shell(Box<shell::Arguments>),
    /// Build an image and install packages now, so that no later run waits for them
    Prepare(prepare::Arguments),
    /// Serve runs and sandboxes over HTTP
    Serve(serve::Arguments),
    /// Serve tools to a model over the Model Context Protocol on standard input and output
    Mcp(mcp::Arguments),
    /// Generate a bearer token for a tenant of the service, and print it with its hash
    #[command(after_help = "Example:\n  oncevm token")]
    Token,
    /// Build, list, inspect, export, import, remove or prune images
    #[command(subcommand, after_help = image::EXAMPLES)]
    Image(image::Command),
    /// List or remove named snapshots and paused sandboxes
    Saved(saved::Arguments),
    /// Check this host, and show how to fix what is missing
    Doctor(doctor::Arguments),
    /// List everything that a guest can reach, and the system calls of its worker
    #[command(after_help = "Examples:\n  oncevm surface\n  oncevm surface --json")]
    Surface {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a shell completion script
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { INTERNAL_ERROR } else { 0 });
        }
    };
    let outcome = match arguments.command {
        Command::Run(arguments) => run::execute(*arguments),
        Command::Judge(arguments) => judge::execute(&arguments),
        Command::Shell(arguments) => shell::execute(&arguments),
        Command::Prepare(arguments) => prepare::execute(arguments).map(|()| 0),
        Command::Serve(arguments) => serve::execute(arguments).map(|()| 0),
        Command::Mcp(arguments) => mcp::execute(arguments).map(|()| 0),
        Command::Completions(arguments) => {
            completions::execute(&arguments, Arguments::command()).map(|()| 0)
        }
        Command::Token => serve::print_new_token().map(|()| 0),
        Command::Image(command) => image::execute(command).map(|()| 0),
        Command::Saved(arguments) => saved::execute(&arguments).map(|()| 0),
        Command::Doctor(arguments) => doctor::execute(&arguments),
        Command::Surface { json } => surface::execute(json).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        notify(error_message(&*error));
        INTERNAL_ERROR
    }))
}
