//! Builds the guest kernel from a source, a config and patches.

mod config;
mod source;
#[cfg(test)]
mod tests;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

pub(crate) use source::Source;
#[cfg(test)]
pub(crate) use source::TOOLCHAIN;

use crate::error::{Context, Error};
use crate::host::{process, tools};
use crate::progress::Steps;
use crate::{digest, embedded};

const UNIPROCESSOR_CONFIG: &str = include_str!("../../../kernel-config/config");
const SMP_CONFIG: &str = concat!(
    include_str!("../../../kernel-config/config"),
    include_str!("../../../kernel-config/smp")
);

/// Where the Debian package installs its prebuilt kernels.
const PACKAGED_KERNELS: &str = "/usr/lib/oncevm";

/// Raise this when the same inputs would now give a different kernel.
const BUILDER_VERSION: &str = "1";
/// About how many objects the built-in config compiles. Kbuild cannot tell in advance.
const EXPECTED_OBJECTS: u64 = 830;
/// GCC emits the same code 10% faster without warnings and with less garbage collection.
const FAST_CFLAGS: &str = "-w -pipe --param=ggc-min-heapsize=262144";
/// Keeps the time and the builder's name out of the kernel.
const FIXED_BUILD_VALUES: [(&str, &str); 4] = [
    ("KBUILD_BUILD_TIMESTAMP", "Mon Jan  1 00:00:00 UTC 2024"),
    ("KBUILD_BUILD_USER", "oncevm"),
    ("KBUILD_BUILD_HOST", "oncevm"),
    ("KBUILD_BUILD_VERSION", "1"),
];

/// The inputs of a kernel build.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    source: &'a Source,
    config: &'a str,
    /// Names and texts, in the order to apply them.
    patches: &'a [(&'a str, &'a str)],
}

impl<'a> Plan<'a> {
    pub(crate) fn builtin(source: &'a Source, vcpus: u8) -> Self {
        let config = if vcpus == 1 { UNIPROCESSOR_CONFIG } else { SMP_CONFIG };
        Plan { source, config, patches: embedded::KERNEL_PATCHES }
    }

    /// Covers the source's path but not its contents, so the kernel stays valid if the source is
    /// removed.
    pub(crate) fn cache_key(&self) -> String {
        self.key_with(self.source.path().as_os_str().as_bytes())
    }

    /// Like the cache key, but without the source's path, so it is the same on every host.
    pub(crate) fn settings_key(&self) -> String {
        self.key_with(b"")
    }

    /// The matching prebuilt kernel, if one is installed and the user named no other source.
    pub(crate) fn packaged(&self) -> Option<PathBuf> {
        let name = format!("vmlinux-{}", digest::hex(&self.settings_key()));
        let path = Path::new(PACKAGED_KERNELS).join(name);
        (matches!(self.source, Source::Debian) && path.is_file()).then_some(path)
    }

    fn key_with(&self, source: &[u8]) -> String {
        // Rewording a comment should not cost a build.
        let settings = config::settings(self.config).collect::<Vec<_>>().join("\n");
        let patches = self.patches.iter().map(|(_, text)| text.as_bytes());
        let fixed = [BUILDER_VERSION.as_bytes(), source, settings.as_bytes()];
        digest::of_parts(fixed.into_iter().chain(patches))
    }

    /// Builds in the directory `work`, and writes the stripped kernel to `output`.
    pub(crate) fn build(&self, work: &Path, output: &Path, steps: &Steps) -> Result<(), Error> {
        tools::require(&self.source.tools())?;
        check_work_path(work)?;
        let tree = self.source.unpack(work, steps)?;

        steps.begin("Configuring the kernel", None);
        // Only a tree that has been built before has this. Its objects must not be reused.
        if tree.join("include/config").exists() {
            process::run("clean the kernel's source", make(&tree).arg("mrproper"))?;
        }
        self.apply_patches(work, &tree)?;
        self.configure(work, &tree)?;
        compile(&tree, steps)?;

        steps.begin("Storing the kernel", None);
        let mut strip = process::command("strip", &tree);
        process::run("strip the kernel", strip.arg("-o").arg(output).arg("vmlinux"))
    }

    fn apply_patches(&self, work: &Path, tree: &Path) -> Result<(), Error> {
        let file = work.join("current.patch");
        self.patches.iter().try_for_each(|(name, text)| {
            fs::write(&file, text).context("write", &file)?;
            let mut patch = process::command("patch", tree);
            patch.args(["-p1", "--batch", "--forward", "--input"]).arg(&file);
            process::run(&format!("apply {name} to {}", self.source.path().display()), &mut patch)
        })
    }

    fn configure(&self, work: &Path, tree: &Path) -> Result<(), Error> {
        let action = "configure the kernel";
        let (wanted, result) = (work.join("wanted.config"), tree.join(".config"));
        fs::write(&wanted, self.config).context("write", &wanted)?;
        process::run(action, make(tree).env("KCONFIG_ALLCONFIG", &wanted).arg("allnoconfig"))?;
        let result = fs::read_to_string(&result).context("read", &result)?;
        let ignored = config::ignored_settings(self.config, &result);
        if ignored.is_empty() {
            return Ok(());
        }
        let detail = format!("these lines did not take effect:\n  {}", ignored.join("\n  "));
        Err(Error::Build { action: action.into(), detail })
    }
}

/// Kbuild refuses spaces and colons, and passes the path through a shell unquoted.
fn check_work_path(work: &Path) -> Result<(), Error> {
    let is_special = |c: &char| c.is_whitespace() || ":;'\"`\\$#%&|()<>*?".contains(*c);
    let Some(special) = work.to_string_lossy().chars().find(is_special) else { return Ok(()) };
    let problem = format!(
        "Linux cannot be built in {}, because that path has {special:?} in it; set ONCEVM_HOME to \
         a path without special characters",
        work.display()
    );
    Err(Error::Host { problem })
}

fn compile(tree: &Path, steps: &Steps) -> Result<(), Error> {
    steps.begin("Compiling the kernel", Some(EXPECTED_OBJECTS));
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut objects = 0;
    let count_object = |line: &str| {
        if matches!(line.split_whitespace().next(), Some("CC" | "AS")) {
            objects += 1;
            steps.advance(objects.min(EXPECTED_OBJECTS - 1));
        }
    };
    let mut make = make(tree);
    make.arg(format!("-j{jobs}")).arg("vmlinux");
    process::run_watching("compile the kernel", &mut make, count_object)?;
    steps.advance(EXPECTED_OBJECTS);
    Ok(())
}

fn make(tree: &Path) -> Command {
    let mut make = process::command("make", tree);
    make.envs(FIXED_BUILD_VALUES).env("KCFLAGS", FAST_CFLAGS);
    make
}

/// Everything that this host lacks for building a kernel and a root disk.
pub fn missing_tools() -> Vec<&'static str> {
    let source = Source::from_env();
    let mut needed = vec![tools::CURL, tools::MKFS, "mke2fs"];
    if Plan::builtin(&source, 1).packaged().is_none() {
        needed.extend(source::TOOLCHAIN);
    }
    tools::missing(&needed)
}
