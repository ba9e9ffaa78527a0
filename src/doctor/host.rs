//! What this host has and lacks. Nothing here builds anything, or runs a guest.

use std::fs::{self, File};

use oncevm_executor::{Executor, Layer};
use oncevm_image::{Store, install_command, missing_tools};
use oncevm_server::error_message;
use oncevm_vmm::{Backend, Host, cgroup_lock};

use super::check::{Check, Level};

const CONFINEMENT_HELP: &str = "see what each layer needs in docs/confinement.md";

/// The settings of KVM that decide how fast a guest is. Each host has only some.
const KVM_PARAMETERS: [(&str, &[&str]); 3] = [
    ("kvm", &["nx_huge_pages", "tdp_mmu", "halt_poll_ns"]),
    ("kvm_intel", &["ept", "enable_apicv", "flexpriority", "unrestricted_guest"]),
    ("kvm_amd", &["npt", "avic", "tsc_scaling"]),
];

pub(super) fn checks() -> Vec<Check> {
    let mut checks = vec![kvm()];
    let has_kvm = checks[0].status != Level::Problem;
    if has_kvm && cgroup_lock::delays_vms() {
        let detail = "this kernel makes each new VM wait milliseconds for its cgroup lock";
        checks.push(Check::new("cgroup lock", Level::Warning, detail).fix(cgroup_lock::FIX));
    }
    match Store::default_path().and_then(Store::open) {
        Ok(store) => {
            if has_kvm {
                checks.extend(confinement());
            }
            checks.extend(store_checks(&store));
        }
        Err(error) => checks.push(unusable_store(error_message(&error))),
    }
    checks
}

/// What whoever reads a report needs to know, and the other checks do not say.
pub(super) fn description() -> Vec<Check> {
    let read = |path: &str| fs::read_to_string(path).map(|text| text.trim().to_owned());
    let (release, cpus) =
        (read("/etc/os-release").unwrap_or_default(), read("/proc/cpuinfo").unwrap_or_default());
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let clock = read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    let host = format!(
        "oncevm {} on {}, {} CPUs, {}, clock source {}",
        env!("CARGO_PKG_VERSION"),
        system.map_or("Linux", |name| name.trim_matches('"')),
        cpus.lines().filter(|line| line.starts_with("processor")).count(),
        if cpus.contains(" hypervisor") { "in a VM" } else { "on bare metal" },
        clock.as_deref().unwrap_or("unknown"),
    );
    let parameters = KVM_PARAMETERS.iter().flat_map(|(module, names)| {
        let value = move |name| read(&format!("/sys/module/{module}/parameters/{name}")).ok();
        names.iter().filter_map(move |name| Some(format!("{module}.{name}={}", value(name)?)))
    });
    let parameters = Vec::from_iter(parameters).join(" ");
    vec![Check::new("host", Level::Ok, host), Check::new("kvm settings", Level::Ok, parameters)]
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
    let level = if all_built { Level::Warning } else { Level::Problem };
    Check::new("build tools", level, format!("missing: {}", missing.join(", ")))
        .fix(install_command(&missing))
}
