//! An image that holds one small program, in a store that never builds a kernel.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use oncevm_image::{Recipe, Silent, Store};

use crate::util::{default_store, succeed};

/// What `/guest` prints as a job.
pub const ANSWER: &str = "the one right answer\n";

/// A new store with a copy of the default store's kernel.
pub fn store(path: &Path) -> Store {
    let kernel =
        default_store().cached_kernel_for_vcpus(1).unwrap().expect("run scripts/build-images");
    let kernels = path.join("kernels");
    fs::create_dir_all(&kernels).unwrap();
    succeed(Command::new("cp").arg("-rp").arg(kernel.path().parent().unwrap()).arg(kernels));
    Store::open(path).unwrap()
}

/// Writes the recipe `name` and its root into `dir`. `machine` is added to its `[machine]` section.
pub fn recipe(dir: &Path, name: &str, machine: &str, script: &[u8]) -> PathBuf {
    let (root, recipe) = (dir.join(name), dir.join(format!("{name}.toml")));
    fs::create_dir(&root).unwrap();
    fs::copy(program(), root.join("guest")).unwrap();
    fs::write(root.join("answer"), ANSWER).unwrap();
    fs::write(root.join("script"), script).unwrap();
    succeed(Command::new("chmod").args(["-R", "755"]).arg(&root));
    let text = format!(
        "format = 1\nname = '{name}'\nroot.from.folder = '{name}'\nenv.NOTE = {ANSWER:?}\n\
         [machine]\nmemory_mib = 64\nprocesses = 16\n{machine}"
    );
    fs::write(&recipe, text).unwrap();
    recipe
}

/// A new store in `dir`, with the image `tiny` built.
pub fn built(dir: &Path, machine: &str) -> Store {
    let store = store(&dir.join("store"));
    store.build(&Recipe::from_file(recipe(dir, "tiny", machine, b"")).unwrap(), &Silent).unwrap();
    store
}

/// Compiles `guest.c`. The result is cached next to the tests, since compiling is slow in the rig.
fn program() -> PathBuf {
    let hash = blake3::hash(include_bytes!("guest.c")).to_hex();
    let dir = env::current_exe().unwrap().with_file_name("");
    let path = dir.join(format!("tiny-guest-{hash:.16}"));
    if !path.exists() {
        let draft = tempfile::NamedTempFile::new_in(&dir).unwrap().into_temp_path();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest.c");
        let flags = ["-static", "-s", "-O1", "-Wall", "-Werror", source, "-o"];
        succeed(Command::new("cc").args(flags).arg(&draft));
        draft.persist(&path).unwrap();
    }
    path
}

#[test]
fn the_program_compiles_and_prints_a_file() {
    assert!(succeed(Command::new(program()).arg("/proc/self/comm")).starts_with("tiny-guest"));
}
