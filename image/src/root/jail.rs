//! Runs the image's own programs on the host, in namespaces that need no privilege.

use std::path::Path;
use std::process::Command;

use super::tree::Tree;
use crate::Error;
use crate::host::process;

/// Runs as root of the new namespaces, with the tree as `$1`. The second user namespace makes the
/// program the guest's `user`, which owns the tree but has no capability to leave the chroot.
const ENTER: &str = r#"set -e
root=$1; shift
mount -t proc -o ro proc "$root/proc"
mount -t tmpfs -o mode=755 dev "$root/dev"
for device in null zero full random urandom; do
    : > "$root/dev/$device"
    mount --bind "/dev/$device" "$root/dev/$device"
done
mkdir -m 1777 "$root/dev/shm"
ln -s /proc/self/fd "$root/dev/fd"
ln -s fd/0 "$root/dev/stdin"
ln -s fd/1 "$root/dev/stdout"
ln -s fd/2 "$root/dev/stderr"
exec unshare --map-user=1000 --map-group=1000 --root="$root" --wd=/workspace "$@"
"#;

const ENVIRONMENT: [&str; 4] = [
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME=/home/user",
    "USER=user",
    "LANG=C.UTF-8",
];

/// Fails, before anything is downloaded, on a host that forbids what [`run`] does.
pub(super) fn check_host(work: &Path) -> Result<(), Error> {
    let mut probe = in_namespaces(work);
    probe.args([
        "--mount-proc",
        "/bin/sh",
        "-c",
        "mount -t tmpfs dev . && unshare --map-user=1000 true",
    ]);
    let mut refusal = String::new();
    let probed =
        process::run_watching("create namespaces", &mut probe, |line| refusal = line.into());
    // Linux reports a namespace limit as ENOSPC. The probe writes nothing, so the disk is not it.
    let Err(Error::Build { .. } | Error::DiskFull { .. }) = probed else { return probed };
    let problem = format!(
        "preparing a root disk needs a VM or unprivileged user namespaces, which this host \
         refuses ({refusal}). Use `oncevm image build`, or Store::build_with"
    );
    Err(Error::Host { problem })
}

/// Runs `command` inside the tree, with no network. Whatever it starts ends with it.
pub(super) fn run(tree: &Tree, work: &Path, command: &[String]) -> Result<(), Error> {
    // The host's `mount` would follow a link that an earlier step left here.
    for mount_point in ["/dev", "/proc"] {
        tree.remove(mount_point)?;
        tree.create_dir(mount_point)?;
    }
    let mut jail = in_namespaces(work);
    jail.args(["/bin/sh", "-c", ENTER, "sh"]).arg(tree.path());
    jail.args(with_clean_environment(command));
    process::run(&format!("run {command:?} in the image"), &mut jail)
}

pub(super) fn with_clean_environment(command: &[String]) -> Vec<String> {
    let prefix = ["/usr/bin/env", "-i"].into_iter().chain(ENVIRONMENT).map(String::from);
    prefix.chain(command.iter().cloned()).collect()
}

fn in_namespaces(work: &Path) -> Command {
    let mut unshare = process::command("unshare", work);
    unshare.args(["--map-root-user", "--kill-child"]);
    unshare.args(["--mount", "--net", "--ipc", "--uts", "--pid"]);
    unshare
}
