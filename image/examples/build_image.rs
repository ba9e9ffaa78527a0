//! Fills the default store without the `oncevm` command: `build_image kernel python my.toml`.

use std::process::ExitCode;
use std::time::Instant;

use oncevm_image::{Error, Progress, Recipe, Store};

struct Log(Instant);

impl Progress for Log {
    fn step(&self, label: &str, _total: Option<u64>) {
        eprintln!("{:6.1} s  {label}", self.0.elapsed().as_secs_f32());
    }

    fn advance(&self, _done: u64) {}

    fn finish(&self) {
        self.step("Finished", None);
    }
}

fn build(what: &str) -> Result<(), Error> {
    let store = Store::open(Store::default_path()?)?;
    let log = Log(Instant::now());
    if what == "kernel" {
        println!("{}", store.kernel(&log)?.path().display());
    } else {
        let recipe = Recipe::builtin(what).map_or_else(|| Recipe::from_file(what), Ok)?;
        println!("{}", store.build(&recipe, &log)?.root_disk().display());
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = std::env::args().skip(1).try_for_each(|what| build(&what)) {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
