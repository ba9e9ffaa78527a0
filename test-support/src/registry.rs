//! Registries on loopback. Clients take their settings from the environment, so a test that uses
//! them is rerun in a child process.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use oncevm_image::Store;

const SERVER: &str = include_str!("registry.py");
const ADDRESS_VARIABLE: &str = "ONCEVM_TEST_REGISTRY";

/// Runs `test` with the registries' address, and checks that no package's code ran on the host.
pub fn with_registries(test: impl FnOnce(&str)) {
    if let Ok(address) = env::var(ADDRESS_VARIABLE) {
        return test(&address);
    }
    let home = tempfile::tempdir().unwrap();
    let canary = home.path().join("canary");
    let mut server = Command::new("python3");
    server.args(["-c", SERVER]).arg(&canary).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let address = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    fs::write(home.path().join(".gemrc"), format!(":sources: ['{address}/ruby/']")).unwrap();

    let mut rerun = Command::new(env::current_exe().unwrap());
    rerun.args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    rerun.env_clear().envs(env::vars().filter(|it| it.0 == "PATH" || it.0.starts_with("ONCEVM_")));
    rerun.env("HOME", home.path()).env("ONCEVM_HOME", Store::default_path().unwrap());
    rerun.env("PIP_CONFIG_FILE", "/dev/null").env("PIP_INDEX_URL", format!("{address}/simple/"));
    rerun.env("npm_config_globalconfig", "/dev/null");
    rerun.env("npm_config_registry", format!("{address}/npm/"));
    rerun.env("GOPROXY", format!("{address}/go,direct")).env("GOSUMDB", "off");
    let output = rerun.env(ADDRESS_VARIABLE, &address).output().unwrap();
    server.wait().unwrap();

    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    assert!(!canary.exists(), "a package's code ran on the host");
}
