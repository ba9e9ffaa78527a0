//! Builds the guest agent and the worker as static programs, which the library then carries inside itself.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROGRAMS: [&str; 2] = ["oncevm-guest-agent", "oncevm-worker"];
const CRATES: [&str; 6] = ["devices", "guest-agent", "protocol", "snapshot", "vmm", "worker"];

fn main() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let sources = CRATES.map(|name| [format!("{name}/Cargo.toml"), format!("{name}/src")]);
    for source in sources.as_flattened().iter().map(String::as_str).chain(["Cargo.toml"]) {
        println!("cargo::rerun-if-changed=../{source}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // OUT_DIR is PROFILE/build/PACKAGE/out. Every build of this package shares one inner build,
    // which cannot use the outer one's directory: that is locked while we run. Cargo goes by files'
    // times, so it would take the programs of one checkout for those of an older one.
    let checkout = BuildHasherDefault::<DefaultHasher>::new().hash_one(&workspace);
    let builds = out.ancestors().nth(2).expect("OUT_DIR is nested");
    let target_dir = builds.join(format!("oncevm-embedded-{checkout:x}"));

    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(&workspace).args(["build", "--profile=embedded", "--target", TARGET]);
    cargo
        .args(PROGRAMS.map(|name| format!("--package={name}")))
        .arg("--target-dir")
        .arg(&target_dir);
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
    );
    cargo.env("CARGO_BUILD_BUILD_DIR", &target_dir).env_remove("RUSTC_WORKSPACE_WRAPPER");
    let status = cargo.status().expect("cargo can be started");
    assert!(status.success(), "cannot build {PROGRAMS:?}, which need a static glibc (libc6-dev)");

    for name in PROGRAMS {
        let built = target_dir.join(TARGET).join("embedded").join(name);
        fs::copy(built, out.join(name)).expect("the program was built");
    }
}
