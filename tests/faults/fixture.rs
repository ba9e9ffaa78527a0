//! A store that the `oncevm` command works on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::MutexGuard;

use oncevm_image::{Recipe, Silent, Store};
use oncevm_test_support::command::Finished;
use oncevm_test_support::tiny::{self, ANSWER};
use tempfile::TempDir;

pub(crate) const IMPORT: &[&str] = &["image", "import", "tiny.tar"];
pub(crate) const BUILD_DISK: &[&str] = &["image", "build", "--no-snapshot", "tiny.toml"];
pub(crate) const BUILD_ALL: &[&str] = &["image", "build", "tiny.toml"];
pub(crate) const RUN: &[&str] =
    &["run", "--image", "tiny", "--mode", "command", "-t", "10m", "--", "/guest"];

pub(crate) struct Fixture {
    dir: TempDir,
    /// A prefix for each command.
    pub(crate) wrapper: Vec<String>,
    _lock: MutexGuard<'static, ()>,
}

impl Fixture {
    /// The store is empty. `tiny.toml` is a recipe, and `tiny.tar` its image with a kernel.
    pub(crate) fn new(machine: &str) -> Self {
        let _lock = oncevm_test_support::exclusive();
        let fixture = Self { dir: TempDir::new().unwrap(), wrapper: Vec::new(), _lock };
        let recipe = Recipe::from_file(tiny::recipe(&fixture.path(""), "tiny", machine, b""));
        let origin = tiny::store(&fixture.path("origin"));
        let image = origin.build(&recipe.unwrap(), &Silent).unwrap();
        origin.export(&image, &fixture.path("tiny.tar"), &Silent).unwrap();
        fs::create_dir(fixture.path("store")).unwrap();
        fixture
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Opens the store with no kernel source, as the commands do.
    pub(crate) fn store(&self) -> Store {
        Store::open(self.path("store")).unwrap().with_kernel_source(self.path("no-source"))
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("env");
        command.args(&self.wrapper).arg(env!("CARGO_BIN_EXE_oncevm")).args(arguments);
        command.current_dir(self.path("")).stdin(Stdio::null());
        // With no source, the attempt to replace a damaged kernel fails at once.
        command.env("ONCEVM_KERNEL_SOURCE", self.path("no-source"));
        command.env("ONCEVM_HOME", self.path("store"));
        command
    }

    pub(crate) fn call(&self, arguments: &[&str]) -> Finished {
        self.command(arguments).output().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn succeed(&self, arguments: &[&str]) {
        oncevm_test_support::succeed(&mut self.command(arguments));
    }

    /// Runs the image. It must print the right answer, or else print nothing and return an error.
    #[track_caller]
    pub(crate) fn run(&self) -> Result<(), String> {
        let output = self.call(RUN);
        if output.code == 0 && output.stdout == ANSWER {
            return Ok(());
        }
        output.assert(125, "");
        Err(output.stderr)
    }
}

/// What a directory holds, sorted. One that is missing holds nothing.
pub(crate) fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Every file below a directory, apart from locks.
pub(crate) fn files(path: &Path) -> Vec<PathBuf> {
    if path.ends_with("locks") || path.extension().is_some_and(|it| it == "lock") {
        Vec::new()
    } else if path.is_dir() {
        children(path).iter().flat_map(|child| files(child)).collect()
    } else {
        Vec::from_iter(path.exists().then(|| path.into()))
    }
}
