//! Turns the bare kernel into the system that a program sees.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::Path;

use oncevm_protocol::{Settings, paths};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, fchdir, setrlimit};

use crate::error::Context;
use crate::{clock, sys};

/// The root's two layers, relative to our working directory, which is outside it.
pub(crate) const LOWER: &str = "image";
pub(crate) const UPPER: &str = "writable/upper";

/// The root of the cgroups, likewise.
pub(crate) const CGROUPS: &str = "cgroup";

/// Where code that was written for hosted notebooks saves its files.
pub(crate) const DATA: &str = "/mnt/data";

const NO_SUID: MountFlags = MountFlags::NOSUID;
const PLAIN: MountFlags = NO_SUID.union(MountFlags::NODEV);
const NO_ATIME: MountFlags = PLAIN.union(MountFlags::NOATIME);
const READ_ONLY: MountFlags = PLAIN.union(MountFlags::RDONLY);

const SYSCTLS: [(&str, &str); 9] = [
    // Housekeeping timers would otherwise fall due in the middle of runs.
    ("vm/stat_interval", "86400"),
    ("vm/compaction_proactiveness", "0"),
    ("vm/dirty_writeback_centisecs", "0"),
    // Nobody reads these reports, and they delay the status.
    ("vm/oom_dump_tasks", "0"),
    ("debug/exception-trace", "0"),
    // The default shrinks with memory, to less than an image may allow.
    ("kernel/threads-max", "32768"),
    // As on any distribution, a user cannot bring root's files into the workspace with a link.
    ("fs/protected_hardlinks", "1"),
    // Nothing else listens here, so any port is the user's, and so is ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 65535"),
];

/// Call it after [`mount_layers`].
pub(crate) fn set_up(settings: &Settings) -> io::Result<()> {
    mount_on("cgroup2", CGROUPS, MountFlags::empty(), "")?;
    enter_root(settings)?;
    for (name, value) in SYSCTLS {
        match fs::write(format!("/proc/sys/{name}"), value) {
            // The kernel for one vCPU has no per-CPU statistics to gather.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.context(format_args!("set {name}"))?,
        }
    }
    // The kernel's own limit shrinks with memory. Children inherit this one, and cannot raise it.
    let count = Some(settings.processes.into());
    setrlimit(Resource::Nproc, Rlimit { current: count, maximum: count })
        .context("raise the limit on processes")?;
    sys::bring_loopback_up().context("bring the loopback interface up")?;
    link_standard_streams().context("fill /dev")?;

    mount_on("tmpfs", "/run/oncevm", NO_ATIME, "mode=0755,size=50%")?;
    give_to_user(paths::JOB.as_ref(), settings)?;
    if settings.volume_links.is_some() {
        fs::create_dir_all(paths::PACKAGES)?;
        mount("/dev/vdb", paths::PACKAGES, "erofs", READ_ONLY, "")?;
    }
    if !settings.has_saved_files {
        make_first_files(settings)?;
    }
    make_directory(paths::RUNNER, 0o755)?;
    for (name, text) in &settings.runner_files {
        fs::write(Path::new(paths::RUNNER).join(name), text).context("write the runner")?;
    }
    Ok(())
}

/// The directories and links that the user finds, and may then change.
fn make_first_files(settings: &Settings) -> io::Result<()> {
    if settings.user[0] != 0 {
        // If the image's is empty, a new one spares every lookup in it the lower layer.
        let _ = fs::remove_dir(paths::WORKSPACE);
    }
    for directory in [paths::WORKSPACE, paths::HOME] {
        give_to_user(directory.as_ref(), settings)?;
    }
    // An image with a file or a link in the way keeps it.
    let _ = fs::create_dir_all("/mnt");
    if fs::create_dir(DATA).is_ok() {
        give_to_user(DATA.as_ref(), settings)?;
    }
    make_directory("/tmp", 0o1777)?;
    for (path, target) in settings.volume_links.iter().flatten() {
        let parent = Path::new(path).parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(parent)?;
        for directory in parent.ancestors().take_while(|it| it.starts_with(paths::HOME)) {
            give_to_user(directory, settings)?;
        }
        // The image may have a link of its own there.
        let _ = fs::remove_file(path);
        symlink(target, path).context(format_args!("link {path}"))?;
    }
    Ok(())
}

fn give_to_user(directory: &Path, settings: &Settings) -> io::Result<()> {
    let [user, group] = settings.user;
    // Root can use it as it is, and a build step must see the image's owner.
    if user == 0 && directory.is_dir() {
        return Ok(());
    }
    make_directory(directory, 0o755)?;
    chown(directory, Some(user), Some(group))
        .context(format_args!("give {} to the user", directory.display()))
}

/// The root is the read-only disk under a tmpfs or a scratch disk, whose size caps what is written.
pub(crate) fn mount_layers(settings: &Settings) -> io::Result<()> {
    clock::set(clock::BOOT)?;
    mount_on("devtmpfs", "/dev", NO_SUID, "")?;
    make_directory("/image", 0o755)?;
    mount("/dev/vda", "/image", "erofs", READ_ONLY, "")?;
    mount_on("tmpfs", "/writable", PLAIN, &format!("size={}m", settings.writable_mib))?;
    make_directory("/writable/shm", 0o1777)?;
    make_directory("/dev/shm", 0o755)?;
    rustix::mount::mount_bind("/writable/shm", "/dev/shm").context("mount /dev/shm")?;
    if settings.has_scratch_disk {
        let is_third = settings.volume_links.is_some() || settings.has_tools_disk;
        let disk = if is_third { "/dev/vdc" } else { "/dev/vdb" };
        mount(disk, "/writable", "ext4", NO_ATIME, "noinit_itable,nobarrier")?;
    }
    make_directory("/writable/upper", 0o755)?;
    make_directory("/writable/work", 0o700)
}

fn enter_root(settings: &Settings) -> io::Result<()> {
    let mut lower = "/image";
    if settings.has_tools_disk {
        make_directory("/tools", 0o755)?;
        mount("/dev/vdb", "/tools", "erofs", READ_ONLY, "")?;
        lower = "/image:/tools";
    }
    let layers = format!("lowerdir={lower},upperdir=/writable/upper,workdir=/writable/work");
    // Only here do set-ID programs work.
    mount_on("overlay", "/new", NO_ATIME - NO_SUID, &format!("{layers},redirect_dir=on,xino=on"))?;

    mount_on("proc", "/new/proc", PLAIN, "")?;
    mount_on("sysfs", "/new/sys", READ_ONLY, "")?;
    mount_on("cgroup2", "/new/sys/fs/cgroup", READ_ONLY, "")?;
    mount_on("mqueue", "/dev/mqueue", PLAIN, "")?;
    mount_on("devpts", "/dev/pts", NO_SUID, "mode=0620,ptmxmode=0666")?;
    fs::create_dir_all("/new/dev")?;
    rustix::mount::mount_move("/dev", "/new/dev").context("move /dev")?;

    let outside = fs::File::open("/")?;
    std::env::set_current_dir("/new")?;
    rustix::mount::mount_move(".", "/").context("move the root")?;
    chroot(".").context("enter the root")?;
    Ok(fchdir(outside)?)
}

fn link_standard_streams() -> io::Result<()> {
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount_on(kind: &str, target: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    fs::create_dir_all(target).context(format_args!("make {target}"))?;
    mount(kind, target, kind, flags, options)
}

fn mount(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> io::Result<()> {
    rustix::mount::mount(source, target, kind, flags, &*CString::new(options)?)
        .context(format_args!("mount {source} on {target}"))
}

fn make_directory(path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .context(format_args!("make {}", path.display()))
}
