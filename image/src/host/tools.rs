//! What a build needs from the host, and how to install it.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Error;

/// A program or a path, as the table names it.
pub(crate) type Tool = &'static str;

pub(crate) const MKFS: Tool = "mkfs.erofs";
pub(crate) const CURL: Tool = "curl";

/// Each row has who needs a tool, the tool, and its package for each of [`INSTALLERS`].
const TABLE: &str = include_str!("../../host-tools.txt");
const INSTALLERS: [(Tool, &str); 4] =
    [("apt-get", "install"), ("dnf", "install"), ("pacman", "-S --needed"), ("zypper", "install")];

pub(crate) fn require(tools: &[Tool]) -> Result<(), Error> {
    let missing = missing(tools);
    if missing.is_empty() { Ok(()) } else { Err(lacking(missing)) }
}

pub(crate) fn lacking(tools: Vec<Tool>) -> Error {
    Error::MissingTools { command: install_command(&tools), tools }
}

/// `PATH`, plus the `sbin` directories that some systems omit for ordinary users.
pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    // Elsewhere they are links to `bin`.
    if !Path::new("/usr/sbin").is_symlink() {
        path.push(":/usr/sbin:/sbin");
    }
    path
}

pub(crate) fn missing(tools: &[Tool]) -> Vec<Tool> {
    tools.iter().copied().filter(|tool| !is_installed(tool)).collect()
}

fn is_installed(name: &str) -> bool {
    if name.starts_with('/') {
        return Path::new(name).exists();
    }
    env::split_paths(&search_path())
        .filter_map(|dir| dir.join(name).metadata().ok())
        .any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The command that installs `tools` on this host. If it has no known installer, that of each.
pub fn install_command(tools: &[&str]) -> String {
    let command = |column| command_of(column, tools);
    match INSTALLERS.iter().position(|(installer, _)| is_installed(installer)) {
        Some(column) => command(column),
        None => Vec::from_iter((0..INSTALLERS.len()).map(command)).join(", or "),
    }
}

fn command_of(column: usize, tools: &[&str]) -> String {
    let rows = TABLE.lines().filter(|line| !line.starts_with('#'));
    let mut packages = Vec::from_iter(rows.filter_map(|row| {
        let mut words = row.split_whitespace().skip(1);
        tools.contains(&words.next()?).then(|| words.nth(column))?
    }));
    packages.sort_unstable();
    packages.dedup();
    let (installer, verb) = INSTALLERS[column];
    format!("sudo {installer} {verb} {}", packages.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_installer_gets_its_own_names() {
        let commands =
            [0, 1, 2, 3].map(|it| command_of(it, &["xz", "/usr/include/gelf.h", "py:pip"]));
        let expected = [
            "sudo apt-get install libelf-dev python3-pip xz-utils",
            "sudo dnf install elfutils-libelf-devel python3-pip xz",
            "sudo pacman -S --needed libelf python-pip xz",
            "sudo zypper install libelf-devel python3-pip xz",
        ];
        assert_eq!(commands, expected);
    }

    #[test]
    fn every_tool_of_a_build_has_a_package() {
        let clients = ["python3", "npm", "ruby", "go", "skopeo", MKFS, CURL];
        for tool in crate::kernel::TOOLCHAIN.iter().chain(&clients) {
            assert!(!command_of(1, &[tool]).ends_with([' ', '-']), "{tool}");
        }
    }
}
