//! Packages from a conda channel that the test writes.

use std::fs;
use std::process::Command;

use crate::support::{Fixture, failure, mode, succeed, text};

fn builder(fixture: &Fixture, specs: &str) -> Command {
    let channel = fixture.path("channel");
    if !channel.exists() {
        let script = include_str!("make_channel.py");
        succeed(Command::new("python3").args(["-c", script]).arg(&channel));
    }
    let mut builder = fixture.builder(&[], "demo", &format!("root.conda = {specs}"));
    builder.env("ONCEVM_CONDA_MIRROR", format!("file://{}", channel.display()));
    builder
}

#[test]
fn packages_are_solved_for_the_root_and_moved_to_their_prefix() {
    let fixture = Fixture::new();
    succeed(&mut builder(&fixture, "['tool', 'pure']"));
    let prefix = fixture.unpack(&fixture.image("demo")).join("opt/conda");
    // The newest tool needs a later glibc, and the next one an older Python than the newest.
    assert_eq!(text(prefix.join("bin/tool")), "#!/opt/conda/bin/python 2.0");
    assert_eq!(mode(prefix.join("bin/tool")), 0o755);
    assert_eq!(text(prefix.join("lib/python3.13/site-packages/pure.py")), "pure");
    let padding = "\0".repeat(2 * ("/build/placeholder".len() - "/opt/conda".len()));
    assert_eq!(text(prefix.join("lib/library")), format!("/opt/conda/a:/opt/conda{padding}\0end"));
    assert!(!prefix.join("info").exists());
}

#[test]
fn an_unknown_or_changed_package_is_refused() {
    let fixture = Fixture::new();
    assert!(failure(&mut builder(&fixture, "['tool 9.*']")).contains("tool 9.*"));
    fs::write(fixture.path("channel/linux-64/tool-2.0-0.conda"), "changed").unwrap();
    let message = failure(&mut builder(&fixture, "['tool']"));
    assert!(
        message.contains("listed SHA-256") && message.contains("ONCEVM_CONDA_MIRROR"),
        "{message}"
    );
    assert_eq!(["tmp", "disks"].map(|dir| fixture.count(dir)), [0, 0]);
}
