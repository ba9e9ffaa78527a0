//! The built-in images' own programs, run on the host in a copy of their root.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use oncevm_image::{Changed, Image, Recipe, Silent, Task, Volume};
use oncevm_test_support::default_store;
use oncevm_test_support::registry::with_registries;

use crate::support::{Apply, Fixture, fake, request, succeed, text};
use crate::volumes::fetch_text;

struct Root {
    fixture: Fixture,
    image: Image,
    path: PathBuf,
}

impl Root {
    /// The disk is that of the tests' store, which is built if it is missing.
    fn of(name: &str) -> Root {
        let fixture = Fixture::new();
        let image = default_store().build(&Recipe::builtin(name).unwrap(), &Silent).unwrap();
        Root { path: fixture.unpack(&image), image, fixture }
    }

    fn command(&self) -> Command {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--net", "--root"]).arg(&self.path);
        unshare.args([
            "/usr/bin/env",
            "-i",
            "PATH=/usr/local/bin:/usr/bin",
            "HOME=/tmp",
            "LANG=C.UTF-8",
            // Without /proc, the linker cannot tell where conda's programs are.
            "LD_ORIGIN_PATH=/opt/conda/bin",
        ]);
        unshare
    }

    fn put_packages(&self, dir: &Path) -> PathBuf {
        let packages = self.path.join("opt/packages");
        succeed(Command::new("rm").arg("-rf").arg(&packages).arg(self.path.join("python")));
        succeed(Command::new("cp").arg("-a").arg(dir).arg(&packages));
        packages
    }

    fn install(&self, names: &[&str], file: &str) -> Result<Volume, String> {
        let guests = fake(|task, apply| self.run(task, apply));
        // No test here compiles anything, so none waits for a disk of compilers.
        let mut recipe = self.image.recipe().clone();
        recipe.name += "-without-tools";
        recipe.language.as_mut().unwrap().build_packages.clear();
        let image = default_store().build(&recipe, &Silent).unwrap();
        let volume =
            self.fixture.store.volume(&image, &request(&image, names, file), &guests, &Silent);
        volume.map_err(|error| error.to_string())
    }

    /// The directories of a Python volume's releases, without their suffixes, and where they are.
    #[track_caller]
    fn releases(&self, names: &[&str], file: &str) -> (String, PathBuf) {
        let volume = self.install(names, file).unwrap_or_else(|error| panic!("{error}"));
        let library = self.fixture.unpack_disk(volume.disk()).join("lib/python3.13/site-packages");
        let all = crate::support::names(library.clone());
        let releases = all.split(' ').filter_map(|name| name.strip_suffix(".dist-info"));
        (Vec::from_iter(releases).join(" "), library)
    }

    fn run(&self, task: &Task<'_>, apply: Apply) -> io::Result<()> {
        let (input, place) = task.input.unwrap();
        let packages = self.put_packages(input);
        let output = self.command().args(&task.commands[1]).output().unwrap();
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        report(&packages, place.as_ref(), apply).unwrap();
        Ok(())
    }
}

fn report(dir: &Path, place: &Path, apply: Apply) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (metadata, path) = (entry.metadata()?, place.join(entry.file_name()));
        if metadata.is_dir() {
            apply(&path, Changed::Directory(metadata.mode()))?;
            report(&entry.path(), &path, apply)?;
        } else {
            apply(&path, Changed::File(metadata.mode(), &mut File::open(entry.path())?))?;
        }
    }
    Ok(())
}

#[test]
fn every_public_module_of_python_data_imports() {
    let root = Root::of("python-data");
    succeed(root.command().args(["python3", "-c", include_str!("check_imports.py")]));
}

#[test]
fn pip_chooses_among_wheels_and_sources_alike() {
    with_registries(|registry| {
        let root = Root::of("python");
        // Its newest release depends on a project that has no wheel.
        assert_eq!(root.releases(&["counting"], "").0, "counting-2.0 sourced-1.0");
        assert_eq!(root.releases(&["counting"], "--only-binary :all:").0, "counting-1.0");

        // Its newest release is a source, whose backend asks for a tool that is a source too.
        let (releases, library) = root.releases(&["lagging"], "");
        assert_eq!(releases, "lagging-2.0 words-1.0");
        assert_eq!(text(library.join("lagging.py")), "ORIGIN = 'source'");
        assert_eq!(root.releases(&["lagging"], "--prefer-binary").0, "lagging-1.0");

        let hash = fetch_text(registry, "/hashes/sourced");
        let locked = format!("sourced==1.0 --hash=sha256:{hash}");
        assert_eq!(root.releases(&[], &locked).0, "sourced-1.0");
    });
}

#[test]
fn a_release_must_support_the_guests_python_and_not_the_hosts() {
    with_registries(|_| {
        assert_eq!(Root::of("python").releases(&["particular"], "").0, "particular-1.0");
    });
}

#[test]
fn a_source_that_cannot_be_built_is_named_with_the_cause() {
    with_registries(|_| {
        let root = Root::of("python");
        for (name, cause) in [
            ("circular", "one of its own build dependencies"),
            ("misnamed", "made no wheel of it"),
            ("misnumbered", "is for another release"),
        ] {
            let message = root.install(&[name], "").unwrap_err();
            let file = format!("{name}-1.0.tar.gz");
            assert!(message.contains(&file) && message.contains(cause), "{message}");
        }
    });
}

#[test]
fn a_gem_that_was_asked_for_comes_before_a_newer_one_of_the_image() {
    with_registries(|_| {
        let root = Root::of("ruby");
        let volume = root.install(&["ostruct:0.0.1", "words"], "").unwrap();
        assert_eq!(volume.env()["RUBYLIB"], "/opt/packages/gems/ostruct-0.0.1/lib");
        root.put_packages(&root.fixture.unpack_disk(volume.disk()));
        let mut ruby = root.command();
        ruby.args(volume.env().iter().map(|(name, value)| format!("{name}={value}")));
        ruby.args(["ruby", "-e", "require 'ostruct'; require 'words'; print ORIGIN, ' ', HELLO"]);
        assert_eq!(succeed(&mut ruby), "volume hello 2.0");
    });
}
