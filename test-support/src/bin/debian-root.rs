//! `debian-root DIR SUITE PACKAGE...` unpacks the root of an image with those packages into `DIR`,
//! which must not exist. The rigs and the deployment tests get their systems this way.

use std::process::Command;
use std::{env, fs};

use oncevm_image::{Recipe, Silent, Store};
use oncevm_test_support::succeed;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [dir, suite, packages @ ..] = &arguments[..] else {
        return Err("usage: debian-root DIR SUITE PACKAGE...".into());
    };
    let work = tempfile::tempdir_in(std::path::absolute(dir)?.with_file_name(""))?;
    let (file, store) = (work.path().join("root.toml"), Store::open(work.path())?);
    let root = format!("suite = {suite:?}\npackages = {packages:?}");
    fs::write(&file, format!("format = 1\nname = 'root'\n[root]\n{root}"))?;
    let image = store.build(&Recipe::from_file(file)?, &Silent).map_err(|it| it.to_string())?;
    let mut unpack = Command::new("fsck.erofs");
    succeed(unpack.arg(format!("--extract={dir}")).arg("--preserve-perms").arg(image.root_disk()));
    Ok(())
}
