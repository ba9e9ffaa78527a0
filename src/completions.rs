//! `oncevm completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Failure, print_line};

const EXAMPLES: &str = "\
Examples:
  oncevm completions bash >~/.local/share/bash-completion/completions/oncevm
  oncevm completions zsh >\"${fpath[1]}/_oncevm\"
  oncevm completions fish >~/.config/fish/completions/oncevm.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// The shell that is to read it
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn execute(arguments: &Arguments) -> Result<(), Failure> {
    // The generator would panic on a closed output.
    let mut script = Vec::new();
    let command = &mut crate::Arguments::command();
    clap_complete::generate(arguments.shell, command, "oncevm", &mut script);
    print_line(String::from_utf8(script)?.trim_end())
}
