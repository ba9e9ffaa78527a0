//! A store whose builds run in child processes, and download from a mirror of their own.

use std::cell::OnceCell;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, fs, io};

use oncevm_image::{
    Changed, Error, Guests, Image, Packages, Progress, Recipe, Silent, Store, Task,
};
pub(crate) use oncevm_test_support::{succeed, wait_until};
use tempfile::TempDir;

/// The test that a child process runs in order to reach [`act_as_builder_if_asked`].
const ENTRY_TEST: &str = "a_recipe_file_becomes_a_stored_image";
const RECIPE_VARIABLE: &str = "ONCEVM_TEST_RECIPE";
pub(crate) const REBUILD_VARIABLE: &str = "ONCEVM_TEST_REBUILD";

pub(crate) const FROM_DIR: &str = "root.from.folder = 'root'\n";

pub(crate) type Apply<'a> = &'a mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>;

/// A stand-in for a VM.
pub(crate) fn fake(run: impl Fn(&Task<'_>, Apply<'_>) -> io::Result<()>) -> impl Guests {
    struct Fake<F>(F);
    impl<F: Fn(&Task<'_>, Apply<'_>) -> io::Result<()>> Guests for Fake<F> {
        fn run(&self, task: &Task<'_>, apply: Apply<'_>) -> Result<(), Error> {
            let failed = |cause: io::Error| Error::Build {
                action: "run a step".into(),
                detail: cause.to_string(),
            };
            self.0(task, apply).map_err(failed)
        }
    }
    Fake(run)
}

/// Passes the label of each step to a closure.
pub(crate) struct OnStep<F>(pub(crate) F);

impl<F: Fn(&str) + Send + Sync> Progress for OnStep<F> {
    fn step(&self, label: &str, _total: Option<u64>) {
        self.0(label);
    }
    fn advance(&self, _done: u64) {}
    fn finish(&self) {}
}

/// In a child process, builds the given recipe and exits.
pub(crate) fn act_as_builder_if_asked() {
    let Some(path) = env::var_os(RECIPE_VARIABLE) else { return };
    let build = || -> Result<Image, Error> {
        let (store, recipe) = (Store::open(Store::default_path()?)?, Recipe::from_file(path)?);
        let build =
            if env::var_os(REBUILD_VARIABLE).is_some() { Store::rebuild } else { Store::build };
        build(&store, &recipe, &OnStep(|it: &str| eprintln!("{it}")))
    };
    std::process::exit(build().map_err(|error| eprintln!("{error}")).map_or(1, |_| 0));
}

pub(crate) struct Fixture {
    dir: TempDir,
    pub(crate) store: Store,
    mirror: OnceCell<TempDir>,
}

impl Fixture {
    pub(crate) fn new() -> Fixture {
        let dir = TempDir::new().unwrap();
        let store = Store::open(dir.path().join("a store")).unwrap();
        let fixture = Fixture { store, dir, mirror: OnceCell::new() };
        succeed(
            Command::new("install")
                .arg("-D")
                .arg(script("counting-curl.sh"))
                .arg(fixture.path("bin/curl")),
        );
        fixture
    }

    /// The directory of `make-mirror.sh`.
    pub(crate) fn mirror(&self) -> &Path {
        let make = || {
            let dir = TempDir::new().unwrap();
            make_mirror(dir.path(), "1");
            dir
        };
        self.mirror.get_or_init(make).path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A fixture with a root for [`FROM_DIR`], which holds the empty file `a`.
    pub(crate) fn with_dir() -> Fixture {
        let fixture = Fixture::new();
        fixture.write("root/a", "");
        fixture
    }

    /// Writes a file, with its parents, and returns its path.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes a recipe file; `body` is what follows the name.
    fn recipe_file(&self, name: &str, body: &str) -> PathBuf {
        self.write(&format!("{name}.toml"), format!("format = 1\nname = {name:?}\n{body}"))
    }

    pub(crate) fn recipe(&self, name: &str, body: &str) -> Recipe {
        Recipe::from_file(self.recipe_file(name, body)).unwrap()
    }

    /// A process that builds a recipe. `wrapper` is a command prefix.
    pub(crate) fn builder(&self, wrapper: &[&str], name: &str, body: &str) -> Command {
        let path = format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap());
        let mut command = Command::new("/usr/bin/env");
        command.args(wrapper).arg(env::current_exe().unwrap());
        command.args(["--exact", ENTRY_TEST, "--nocapture"]).stdout(Stdio::null());
        command.env(RECIPE_VARIABLE, self.recipe_file(name, body));
        command.env("ONCEVM_HOME", self.store.path()).env("PATH", path);
        command.env("ONCEVM_DEBIAN_MIRROR", format!("file://{}/debian", self.mirror().display()));
        command.env("ONCEVM_DEBIAN_KEYRING", self.mirror().join("keyring.gpg"));
        command
    }

    /// Starts a build whose messages go to the file `log`.
    pub(crate) fn start(&self, name: &str, body: &str, log: &str) -> Child {
        let log = fs::File::create(self.path(log)).unwrap();
        self.builder(&[], name, body).stderr(log).spawn().unwrap()
    }

    pub(crate) fn build(&self, name: &str, body: &str) -> Image {
        succeed(&mut self.builder(&[], name, body));
        self.image(name)
    }

    #[track_caller]
    pub(crate) fn image(&self, name: &str) -> Image {
        self.store.find(name).unwrap().unwrap()
    }

    /// Builds in this process, which suits a recipe that downloads nothing.
    pub(crate) fn build_here(&self, body: &str) -> Image {
        self.store.build(&self.recipe("demo", body), &Silent).unwrap()
    }

    /// Checks that a build fails for `cause`, and leaves nothing behind.
    #[track_caller]
    pub(crate) fn assert_refused(&self, body: &str, cause: &str) {
        let message =
            self.store.build(&self.recipe("demo", body), &Silent).unwrap_err().to_string();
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

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/builds").join(name)
}

pub(crate) fn make_mirror(dir: &Path, release: &str) {
    succeed(Command::new("sh").arg(script("make-mirror.sh")).arg(dir).arg(release));
}

/// Any file that `file` includes has the line `words<2`.
pub(crate) fn request(image: &Image, names: &[&str], file: &str) -> Packages {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let read = |_: &Path| Ok("words<2".to_owned());
    Packages::new(image.recipe(), &names, Some((file, &read)), None, &mut Vec::new())
        .unwrap()
        .unwrap()
}

/// Makes it look as if `path` was last used so many days ago.
pub(crate) fn age(path: &Path, days: u64) {
    let used = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
    fs::File::open(path).unwrap().set_modified(used).unwrap();
}

#[track_caller]
pub(crate) fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap()
}

#[track_caller]
pub(crate) fn mode(path: PathBuf) -> u32 {
    path.symlink_metadata().unwrap().mode() & 0o7777
}

/// The user, the group and the mode of a path on an image's disk, such as `0:0 4755`.
#[track_caller]
pub(crate) fn attributes(image: &Image, path: &str) -> String {
    attributes_on(image.root_disk(), path)
}

#[track_caller]
pub(crate) fn attributes_on(disk: &Path, path: &str) -> String {
    let mut dump = Command::new("dump.erofs");
    let inode = succeed(dump.arg(format!("--path={path}")).arg(disk));
    let field = |name: &str| inode.split_once(name).unwrap().1.split(' ').next().unwrap();
    // dump.erofs leaves out the set-ID bits, and fsck.erofs loses them.
    let (mut mode, at) = ([0; 2], field("NID: ").parse::<u64>().unwrap() * 32 + 4);
    fs::File::open(disk).unwrap().read_exact_at(&mut mode, at).unwrap();
    format!("{}:{} {:o}", field("Uid: "), field("Gid: "), u16::from_le_bytes(mode) & 0o7777)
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
