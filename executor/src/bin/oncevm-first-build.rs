//! Builds the kernel, the `python` image and its snapshot. `make run` starts it as soon as the
//! executor is compiled, so that this work overlaps compiling the rest.

use std::process::ExitCode;
use std::thread;

use oncevm_executor::{Executor, Progress};
use oncevm_image::{Recipe, Store};

const IMAGE: &str = "python";

struct Lines;

impl Progress for Lines {
    fn step(&self, label: &str, _total: Option<u64>) {
        eprintln!("oncevm: {label}...");
    }
    fn advance(&self, _done: u64) {}
    fn finish(&self) {}
}

fn build() -> Result<(), Box<dyn std::error::Error>> {
    let executor = Executor::builder().progress(Lines).on_warning(|_| {}).start()?;
    let store = Store::open(Store::default_path()?)?;
    thread::scope(|scope| {
        // If this fails, `prepare` builds the root disk again and says what is wrong.
        if let (Ok(None), Some(recipe)) = (store.find(IMAGE), Recipe::builtin(IMAGE)) {
            let (store, executor) = (&store, &executor);
            scope.spawn(move || drop(store.build_with(&recipe, &Lines, executor)));
        }
        store.kernel_for_vcpus(1, &Lines)
    })?;
    executor.prepare(IMAGE)?;
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = build() else { return ExitCode::SUCCESS };
    eprintln!("oncevm: {error}");
    ExitCode::FAILURE
}
