//! A store whose builds run in child processes, where a script stands in for mmdebstrap.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use oncevm_image::{Error, Image, Progress, Recipe, Silent, Store};
pub(crate) use oncevm_test_support::{succeed, wait_until};
use tempfile::TempDir;

/// The test that a child process runs in order to reach [`act_as_builder_if_asked`].
const ENTRY_TEST: &str = "a_recipe_file_becomes_a_stored_image";
const RECIPE_VARIABLE: &str = "ONCEVM_TEST_RECIPE";
pub(crate) const REBUILD_VARIABLE: &str = "ONCEVM_TEST_REBUILD";

struct PrintSteps;

impl Progress for PrintSteps {
    fn step(&self, label: &str, _total: Option<u64>) {
        eprintln!("{label}");
    }
    fn advance(&self, _done: u64) {}
    fn finish(&self) {}
}

/// In a child process, builds the given recipe and exits.
pub(crate) fn act_as_builder_if_asked() {
    let Some(path) = env::var_os(RECIPE_VARIABLE) else { return };
    let build = || -> Result<Image, Error> {
        let store = Store::open(Store::default_path()?)?;
        let build =
            if env::var_os(REBUILD_VARIABLE).is_some() { Store::rebuild } else { Store::build };
        build(&store, &Recipe::from_file(path)?, &PrintSteps)
    };
    std::process::exit(build().map_err(|error| eprintln!("{error}")).map_or(1, |_| 0));
}

pub(crate) struct Fixture {
    dir: TempDir,
    pub(crate) store: Store,
}

impl Fixture {
    pub(crate) fn new() -> Fixture {
        let dir = TempDir::new().unwrap();
        let fixture = Fixture { store: Store::open(dir.path().join("a store")).unwrap(), dir };
        fs::create_dir(fixture.path("bin")).unwrap();
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/builds/fake-mmdebstrap.sh");
        succeed(Command::new("install").arg(script).arg(fixture.path("bin/mmdebstrap")));
        fs::write(fixture.path("bin/release"), "1").unwrap();
        fixture
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes a recipe file; `body` is what follows the name.
    pub(crate) fn recipe_file(&self, name: &str, body: &str) -> PathBuf {
        let path = self.path(&format!("{name}.toml"));
        fs::write(&path, format!("format = 1\nname = {name:?}\n{body}")).unwrap();
        path
    }

    pub(crate) fn recipe(&self, name: &str, body: &str) -> Recipe {
        Recipe::from_file(self.recipe_file(name, body)).unwrap()
    }

    /// A process that builds `recipe`. `wrapper` is a command prefix.
    pub(crate) fn builder(&self, wrapper: &[&str], recipe: &Path) -> Command {
        let path = format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap());
        let mut command = Command::new("/usr/bin/env");
        command.args(wrapper).arg(env::current_exe().unwrap());
        command.args(["--exact", ENTRY_TEST, "--nocapture"]).stdout(Stdio::null());
        command.env(RECIPE_VARIABLE, recipe).env("ONCEVM_HOME", self.store.path());
        command.env("PATH", path);
        command
    }

    /// Starts a build whose messages go to the file `log`.
    pub(crate) fn start(&self, recipe: &Path, log: &str) -> Child {
        let log = fs::File::create(self.path(log)).unwrap();
        self.builder(&[], recipe).stderr(log).spawn().unwrap()
    }

    pub(crate) fn build(&self, name: &str, body: &str) -> Image {
        succeed(&mut self.builder(&[], &self.recipe_file(name, body)));
        self.store.find(name).unwrap().unwrap()
    }

    /// Builds in this process, which suits a recipe that needs no mmdebstrap.
    pub(crate) fn build_here(&self, body: &str) -> Result<Image, String> {
        self.store.build(&self.recipe("demo", body), &Silent).map_err(|error| error.to_string())
    }

    /// Checks that a build fails for `cause`, and leaves nothing behind.
    #[track_caller]
    pub(crate) fn assert_refused(&self, body: &str, cause: &str) {
        let message = self.build_here(body).unwrap_err();
        assert!(message.contains(cause), "{message}");
        assert_eq!(self.count("tmp"), 0);
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn downloads(&self) -> usize {
        self.read("bin/calls").lines().count()
    }

    /// How many entries a directory of the store has.
    pub(crate) fn count(&self, dir: &str) -> usize {
        fs::read_dir(self.store.path().join(dir)).map_or(0, Iterator::count)
    }

    /// Checks the image's disk and unpacks it.
    pub(crate) fn unpack(&self, image: &Image) -> PathBuf {
        self.unpack_disk(image.root_disk())
    }

    pub(crate) fn unpack_disk(&self, disk: &Path) -> PathBuf {
        let target = tempfile::tempdir_in(self.dir.path()).unwrap().keep().join("unpacked");
        let extract = format!("--extract={}", target.display());
        succeed(Command::new("fsck.erofs").args([&extract, "--preserve-perms"]).arg(disk));
        target
    }
}

#[track_caller]
pub(crate) fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap()
}

#[track_caller]
pub(crate) fn mode(path: PathBuf) -> u32 {
    path.symlink_metadata().unwrap().mode() & 0o7777
}

/// What is in a directory, sorted and joined by spaces.
#[track_caller]
pub(crate) fn names(dir: PathBuf) -> String {
    let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.to_string_lossy().into_owned()).collect();
    names.sort();
    names.join(" ")
}

/// Runs a command that must fail, and returns its stderr.
#[track_caller]
pub(crate) fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    message
}
