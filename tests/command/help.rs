//! `--help` and completions.

use std::process::Command;

use crate::support::call;

#[test]
fn each_commands_help_has_an_example() {
    let help = call(&["--help"]).stdout;
    let listed = help.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let names: Vec<_> = listed.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"mcp"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let help = call(&[name, "--help"]).stdout;
        assert!(help.contains(&format!("\n  oncevm {name}")), "{help}");
    }
}

#[test]
fn bash_completes_a_flag_and_other_shells_get_a_script() {
    let ask = "COMP_WORDS=(oncevm run --disp) COMP_CWORD=2; _oncevm oncevm --disp run";
    let script = format!("{}\n{ask}; echo \"$COMPREPLY\"", call(&["completions", "bash"]).stdout);
    let output = Command::new("bash").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, b"--displays\n", "{output:?}");
    for shell in ["zsh", "Fish"] {
        assert!(call(&["completions", shell]).stdout.contains("displays"));
    }
}
