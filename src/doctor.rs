//! `oncevm doctor`: checks this host. It builds nothing.

use std::error::Error;
use std::fs::{self, File};

use anyhow::Result;
use oncevm_executor::{Executor, Layer};
use oncevm_image::{MissingTool, Store, missing_tools};
use oncevm_server::error_message;
use oncevm_vmm::{Backend, Host};
use serde::Serialize;

use crate::output::print_line;

const CONFINEMENT_HELP: &str = "see what each layer needs in docs/confinement.md";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Level,
    detail: String,
    fix: Option<String>,
}

impl Check {
    fn new(name: &'static str, status: Level, detail: impl ToString) -> Self {
        Self { name, status, detail: detail.to_string(), fix: None }
    }

    fn failed(name: &'static str, error: &(dyn Error + 'static)) -> Self {
        Self::new(name, Level::Problem, error_message(error))
    }

    fn fix(self, command: impl Into<String>) -> Self {
        Self { fix: Some(command.into()), ..self }
    }
}

/// The exit code is 1 if there is a problem.
pub(crate) fn execute(json: bool) -> Result<u8> {
    let mut checks = vec![kvm()];
    match Store::default_path().and_then(Store::open) {
        Ok(store) => {
            if checks[0].status != Level::Problem {
                checks.extend(confinement());
            }
            checks.extend(store_checks(&store));
        }
        Err(error) => checks.push(unusable_store(error_message(&error))),
    }
    let healthy = checks.iter().all(|check| check.status != Level::Problem);
    if json {
        print_line(serde_json::json!({ "ok": healthy, "checks": checks }))?;
    } else {
        for Check { name, status, detail, fix } in &checks {
            let mark = match status {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            print_line(format_args!("{mark:<8} {name:<12} {detail}"))?;
            if let Some(fix) = fix {
                print_line(format_args!("{:21} fix: {fix}", ""))?;
            }
        }
    }
    Ok(u8::from(!healthy))
}

fn kvm() -> Check {
    match Host::open() {
        Ok(host) if host.backend() == Backend::Software => Check::new(
            "kvm",
            Level::Warning,
            "software KVM (PVM): this is not hardware isolation, and guest kernel work is very slow",
        )
        .fix("for untrusted code, use a host with VT-x or AMD-V"),
        Ok(host) => Check::new("kvm", Level::Ok, host.fingerprint()),
        Err(error) => {
            let text = error_message(&error);
            let (cause, fix) = text.split_once(". ").unwrap_or((&text, "see docs/hosts.md"));
            Check::new("kvm", Level::Problem, cause).fix(fix)
        }
    }
}

/// Starts a worker, and returns one check for each of its confinement layers.
fn confinement() -> Vec<Check> {
    let executor = Executor::builder().on_warning(|_| {}).start();
    let layers = match executor.and_then(|executor| executor.confinement()) {
        Ok(layers) => layers,
        Err(error) => return vec![Check::failed("confinement", &error).fix(CONFINEMENT_HELP)],
    };
    let describe = |Layer { name, lack, .. }| match lack {
        None => Check::new(name, Level::Ok, "in force for workers"),
        Some(lack) => {
            Check::new(name, Level::Warning, format!("not in force: {lack}")).fix(match name {
                "cgroup" => "set ONCEVM_CGROUP to a delegated cgroup v2 directory",
                _ => CONFINEMENT_HELP,
            })
        }
    };
    layers.into_iter().map(describe).collect()
}

fn unusable_store(cause: impl ToString) -> Check {
    Check::new("store", Level::Problem, cause).fix("set ONCEVM_HOME to a writable directory")
}

fn store_checks(store: &Store) -> [Check; 4] {
    let probe = store.path().join(format!(".doctor-{}", std::process::id()));
    let writable = match File::create(&probe).and_then(|_| fs::remove_file(&probe)) {
        Ok(()) => Check::new("store", Level::Ok, store.path().display()),
        Err(error) => {
            unusable_store(format!("cannot write in {}: {error}", store.path().display()))
        }
    };
    let not_built = |name| {
        Check::new(name, Level::Warning, "not built yet, so the first run takes some minutes")
            .fix("oncevm image build python")
    };
    let kernel = match store.cached_kernel_for_vcpus(1) {
        Ok(Some(kernel)) => Check::new("kernel", Level::Ok, kernel.path().display()),
        Ok(None) => not_built("kernel"),
        Err(error) => Check::failed("kernel", &error),
    };
    let images = match store.list() {
        Ok(images) if images.is_empty() => not_built("images"),
        Ok(images) => {
            let names: Vec<_> = images.iter().map(|image| image.name()).collect();
            Check::new("images", Level::Ok, names.join(", "))
        }
        Err(error) => Check::failed("images", &error),
    };
    let all_built = kernel.status == Level::Ok && images.status == Level::Ok;
    [writable, build_tools(all_built), kernel, images]
}

fn build_tools(all_built: bool) -> Check {
    let missing = missing_tools();
    if missing.is_empty() {
        return Check::new("build tools", Level::Ok, "everything for building kernels and images");
    }
    let names: Vec<_> = missing.iter().map(|tool| tool.name).collect();
    let level = if all_built { Level::Warning } else { Level::Problem };
    Check::new("build tools", level, format!("missing: {}", names.join(", ")))
        .fix(MissingTool::install_command(&missing))
}
