//! Embeds whole directories, so that a new recipe, runner or kernel patch needs no Rust change.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each constant's name, its source directory, and the file name suffix to include.
const TABLES: [(&str, &str, &str); 3] = [
    ("RECIPES", "recipes", ".toml"),
    ("RUNNERS", "../guest-agent/runners", ""),
    ("KERNEL_PATCHES", "../kernel-config/patches", ".patch"),
];

fn main() -> io::Result<()> {
    let cargo_path = |name| PathBuf::from(env::var_os(name).expect("cargo sets this"));
    let mut code = String::new();
    for (constant, dir, suffix) in TABLES {
        println!("cargo::rerun-if-changed={dir}");
        let dir = cargo_path("CARGO_MANIFEST_DIR").join(dir);
        let mut files = Vec::new();
        if dir.exists() {
            collect_files(&dir, &mut files)?;
        }
        files.sort();
        code += &format!("pub(crate) const {constant}: &[(&str, &str)] = &[\n");
        for file in files.iter().filter(|file| file.to_string_lossy().ends_with(suffix)) {
            let name = file.strip_prefix(&dir).expect("found under the directory");
            code += &format!("    ({name:?}, include_str!({file:?})),\n");
        }
        code += "];\n";
    }
    fs::write(cargo_path("OUT_DIR").join("embedded.rs"), code)
}

fn collect_files(dir: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        // Editors, linters and Python leave these behind, and they are not text.
        if name.to_string_lossy().starts_with('.') || name == "__pycache__" {
            continue;
        }
        if entry.path().is_dir() {
            collect_files(&entry.path(), files)?;
        } else {
            files.push(entry.path());
        }
    }
    Ok(())
}
