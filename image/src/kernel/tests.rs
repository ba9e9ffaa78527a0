//! Kernel builds, against a source tree with a fake Makefile.

use std::sync::Mutex;

use tempfile::TempDir;

use super::*;
use crate::{Kernel, Progress, Silent, Store};

const CONFIG: &str = "# A comment\nCONFIG_A=y\n# CONFIG_B is not set\n";
const PATCHES: &[(&str, &str)] =
    &[("fix.patch", "--- a/greeting.h\n+++ b/greeting.h\n@@ -1 +1 @@\n-\"stock\"\n+\"patched\"\n")];
const MAKEFILE: &str = "VERSION = 6\nPATCHLEVEL = 12\n\
    allnoconfig:\n\t@{ grep -v -e UNKNOWN -e =n $$KCONFIG_ALLCONFIG; echo CONFIG_FORCED=y; } > .config\n\
    vmlinux:\n\t@echo '  CC      main.o'\n\t@echo '  AS      head.o'\n\t@gcc -g -o vmlinux main.c\n\
    mrproper:\n\t@rm -r vmlinux include/config\n";
const MAIN: &str =
    "int puts(const char *);\nint main(void) { puts(\n#include \"greeting.h\"\n); }\n";

struct Fixture {
    dir: TempDir,
    store: Store,
    tree: std::path::PathBuf,
}

impl Fixture {
    fn new() -> Fixture {
        let dir = TempDir::new().unwrap();
        let tree = dir.path().join("linux-6.12");
        fs::create_dir(&tree).unwrap();
        for (name, text) in
            [("Makefile", MAKEFILE), ("main.c", MAIN), ("greeting.h", "\"stock\"\n")]
        {
            fs::write(tree.join(name), text).unwrap();
        }
        Fixture { store: Store::open(dir.path().join("store")).unwrap(), dir, tree }
    }

    fn build(&self, source: &Path, config: &str, progress: &dyn Progress) -> Result<Kernel, Error> {
        let source = &Source::named(source);
        self.store.kernel_for(&Plan { source, config, patches: PATCHES }, progress)
    }

    /// Builds, expects a failure that leaves nothing behind, and returns its message.
    fn failure(&self, source: &Path, config: &str) -> String {
        let message = self.build(source, config, &Silent).unwrap_err().to_string();
        assert!(!self.store.path().join("kernels").exists());
        assert_eq!(fs::read_dir(self.store.path().join("tmp")).unwrap().count(), 0);
        message
    }
}

#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

impl Progress for Recorder {
    fn step(&self, label: &str, _total: Option<u64>) {
        self.0.lock().unwrap().push(label.into());
    }
    fn advance(&self, done: u64) {
        self.0.lock().unwrap().push(done.to_string());
    }
    fn finish(&self) {
        self.0.lock().unwrap().push("finished".into());
    }
}

fn greeting(kernel: &Kernel, fixture: &Fixture) -> String {
    let program = fixture.dir.path().join("program");
    // Copied by another process: our own open descriptor could leak into a parallel test's child.
    let mut install = Command::new("install");
    assert!(install.arg(kernel.path()).arg(&program).status().unwrap().success());
    String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap()
}

#[test]
fn a_directory_is_patched_built_and_stripped_without_being_changed() {
    let (fixture, events) = (Fixture::new(), Recorder::default());
    let kernel = fixture.build(&fixture.tree, CONFIG, &events).unwrap();

    assert_eq!(greeting(&kernel, &fixture), "patched\n");
    assert!(!String::from_utf8_lossy(&fs::read(kernel.path()).unwrap()).contains(".debug_info"));
    assert_eq!(kernel.digest(), digest::of_file(kernel.path()).unwrap().0);
    assert_eq!(fs::read_to_string(fixture.tree.join("greeting.h")).unwrap(), "\"stock\"\n");
    assert_eq!(fs::read_dir(&fixture.tree).unwrap().count(), 3);
    assert_eq!(fs::read_dir(fixture.store.path().join("tmp")).unwrap().count(), 0);
    let expected =
        format!("Compiling the kernel,1,2,{EXPECTED_OBJECTS},Storing the kernel,finished");
    assert!(events.0.lock().unwrap().join(",").ends_with(&expected));
}

#[test]
fn a_kernel_stays_valid_after_its_tarball_is_removed() {
    let fixture = Fixture::new();
    let tarball = fixture.dir.path().join("linux.tar.xz");
    let mut tar = process::command("tar", fixture.dir.path());
    process::run("pack", tar.arg("-cJf").arg(&tarball).arg("linux-6.12")).unwrap();
    let built = fixture.build(&tarball, CONFIG, &Silent).unwrap();
    assert_eq!(greeting(&built, &fixture), "patched\n");

    fs::remove_file(&tarball).unwrap();
    let events = Recorder::default();
    assert_eq!(fixture.build(&tarball, CONFIG, &events).unwrap().digest(), built.digest());
    assert!(events.0.lock().unwrap().is_empty());
}

#[test]
fn earlier_build_products_in_a_directory_are_not_used() {
    let fixture = Fixture::new();
    fs::create_dir_all(fixture.tree.join("include/config")).unwrap();
    fs::write(fixture.tree.join("vmlinux"), "stale").unwrap();
    let kernel = fixture.build(&fixture.tree, CONFIG, &Silent).unwrap();
    assert_eq!(greeting(&kernel, &fixture), "patched\n");
    assert_eq!(fs::read(fixture.tree.join("vmlinux")).unwrap(), b"stale");
}

#[test]
fn a_truncated_kernel_is_built_again() {
    let fixture = Fixture::new();
    let first = fixture.build(&fixture.tree, CONFIG, &Silent).unwrap();
    fs::remove_file(first.path()).unwrap();
    fs::write(first.path(), "\x7fELF").unwrap();
    let second = fixture.build(&fixture.tree, CONFIG, &Silent).unwrap();
    assert_eq!(greeting(&second, &fixture), "patched\n");
}

#[test]
fn simultaneous_callers_share_one_build() {
    let (fixture, events) = (Fixture::new(), Recorder::default());
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| fixture.build(&fixture.tree, CONFIG, &events).unwrap());
        }
    });
    let events = events.0.lock().unwrap();
    assert_eq!(events.iter().filter(|event| *event == "Compiling the kernel").count(), 1);
}

#[test]
fn the_key_follows_settings_patches_and_source_but_not_comments() {
    let plan = Plan { source: &Source::Debian, config: CONFIG, patches: PATCHES };
    let key = plan.cache_key();
    assert_eq!(key, Plan { config: &CONFIG.replace("A comment", "Another"), ..plan }.cache_key());
    assert_ne!(key, Plan { config: "CONFIG_A=y\n", ..plan }.cache_key());
    assert_ne!(key, Plan { patches: &[], ..plan }.cache_key());
    assert_ne!(key, Plan { source: &Source::named("/linux".as_ref()), ..plan }.cache_key());
}

#[test]
fn config_lines_without_effect_are_listed() {
    let fixture = Fixture::new();
    let config = "CONFIG_A=y\nCONFIG_UNKNOWN=y\n# CONFIG_FORCED is not set\nCONFIG_FORCE=n\n";
    assert_eq!(
        fixture.failure(&fixture.tree, config),
        "cannot configure the kernel: these lines did not take effect:\n  CONFIG_UNKNOWN=y\n  \
         # CONFIG_FORCED is not set"
    );
}

#[test]
fn a_failed_patch_or_compilation_shows_its_output() {
    let fixture = Fixture::new();
    fs::write(fixture.tree.join("main.c"), "#error out of cheese\n").unwrap();
    let message = fixture.failure(&fixture.tree, CONFIG);
    assert!(message.starts_with("cannot compile") && message.contains("cheese"), "{message}");

    fs::write(fixture.tree.join("greeting.h"), "\"different\"\n").unwrap();
    let message = fixture.failure(&fixture.tree, CONFIG);
    assert!(message.contains("apply fix.patch") && message.contains("FAILED"), "{message}");
}

#[test]
fn unusable_sources_are_refused() {
    let fixture = Fixture::new();
    let refuses = |source: &Path, cause: &str| {
        let message = fixture.failure(source, CONFIG);
        assert!(message.contains(cause) && message.contains(source.to_str().unwrap()), "{message}");
    };
    refuses(&fixture.tree.join("absent"), "No such file");
    fs::write(fixture.tree.join("noise"), "noise".repeat(4096)).unwrap();
    refuses(&fixture.tree.join("noise"), "does not look like a tar archive");
    refuses(fixture.dir.path(), "no Linux Makefile");
    fs::write(fixture.tree.join("Makefile"), MAKEFILE.replace("= 12", "= 1")).unwrap();
    refuses(&fixture.tree, "it is Linux 6.1, but oncevm needs 6.12");
}

#[test]
fn a_store_path_that_kbuild_cannot_handle_is_explained() {
    let mut fixture = Fixture::new();
    fixture.store = Store::open(fixture.dir.path().join("my store")).unwrap();
    assert!(fixture.failure(&fixture.tree, CONFIG).contains("has ' ' in it; set ONCEVM_HOME"));
}
