//! `oncevm completions`.

use anyhow::Result;
use clap_complete::Shell;

use crate::output::print_line;

const EXAMPLES: &str = "\
Examples:
  oncevm completions bash >~/.local/share/bash-completion/completions/oncevm
  oncevm completions zsh >\"${fpath[1]}/_oncevm\"
  oncevm completions fish >~/.config/fish/completions/oncevm.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// The shell to generate the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn execute(arguments: &Arguments, mut command: clap::Command) -> Result<()> {
    // The generator would panic if it wrote to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "oncevm", &mut script);
    print_line(String::from_utf8(script)?.trim_end())
}
