//! Downloads and unpacks Debian packages with mmdebstrap.

use std::env;
use std::ffi::OsStr;
use std::path::Path;

use super::jail;
use super::tree::Tree;
use crate::host::{files, process};
use crate::progress::Steps;
use crate::{Error, Root};

/// In every image: what scripts assume of any Linux system.
const BASE_PACKAGES: &[&str] = &[
    "base-files",
    "bash",
    "coreutils",
    "dash",
    "debianutils",
    "diffutils",
    "findutils",
    "grep",
    "gzip",
    "hostname",
    "libc-bin",
    "mawk",
    "ncurses-base",
    "ncurses-bin",
    "netbase",
    "procps",
    "sed",
    "tar",
    "tzdata",
    // Without it apt picks usrmerge, which brings all of Perl.
    "usr-is-merged",
];

/// Runs before anything is unpacked, so that what packages put in /bin lands in /usr/bin.
const MERGE_USR: &str = r#"for d in bin sbin lib lib64; do mkdir -p "$1/usr/$d" && ln -s "usr/$d" "$1/$d" || exit; done"#;

const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];

/// mmdebstrap's log messages, and the progress label for each.
const PHASES: [(&str, &str); 2] = [
    ("I: downloading packages", "Downloading Debian packages"),
    ("I: extracting archives", "Unpacking Debian packages"),
];

/// Documentation, translations, and what mmdebstrap copies from the host or keeps for apt.
const LEFTOVERS: &[&str] = &[
    "/etc/apt",
    "/etc/resolv.conf",
    "/usr/share/doc-base",
    "/usr/share/info",
    "/usr/share/lintian",
    "/usr/share/locale",
    "/usr/share/man",
    "/var/cache/apt",
    "/var/lib/apt",
    "/var/log/apt",
];

pub(super) fn unpack(root: &Root, tree: &Tree, work: &Path, steps: &Steps) -> Result<(), Error> {
    steps.begin("Fetching Debian's package lists", None);
    let extra = root.packages.iter().map(String::as_str);
    let packages: Vec<_> = BASE_PACKAGES.iter().copied().chain(extra).collect();

    // Given no mirror, mmdebstrap uses Debian's own, with the suite's security updates.
    let mut mmdebstrap = jail::as_ordinary_user("mmdebstrap", work);
    mmdebstrap
        .envs(PROXY_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))))
        .args(["--mode=chrootless", "--variant=extract", "--format=directory"])
        .arg("--aptopt=Acquire::Retries \"3\"")
        .arg(format!("--setup-hook={MERGE_USR}"))
        .arg(format!("--include={}", packages.join(",")))
        .arg(&root.suite)
        .arg(tree.path());
    process::run_watching("fetch the Debian packages", &mut mmdebstrap, |line| {
        if let Some((_, label)) = PHASES.iter().find(|(message, _)| line.starts_with(message)) {
            steps.begin(label, None);
        }
    })
}

pub(super) fn strip_leftovers(tree: &Tree) -> Result<(), Error> {
    LEFTOVERS.iter().try_for_each(|path| tree.remove(path))?;
    // Licences stay, and so do the links by which packages share one.
    for package in files::children(&tree.resolve("/usr/share/doc")?)? {
        if package.is_dir() && !package.is_symlink() {
            let documents = files::children(&package)?;
            let is_licence = |path: &Path| path.file_name() == Some(OsStr::new("copyright"));
            let mut others = documents.iter().filter(|path| !is_licence(path));
            others.try_for_each(|path| files::remove(path))?;
        }
    }
    Ok(())
}
