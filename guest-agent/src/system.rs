//! Turns the bare kernel into the system that a program sees.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::Path;

use libc::{MS_BIND, MS_MOVE, MS_NOATIME, MS_NODEV, MS_NOSUID, MS_RDONLY};
use oncevm_protocol::{Settings, paths};

use crate::freezer;
use crate::sys::{self, Attempt, mount};

/// The root's two layers, relative to our working directory, which is outside it.
pub(crate) const LOWER: &str = "image";
pub(crate) const UPPER: &str = "writable/upper";

/// 2024-01-02, in nanoseconds. OpenSSL reseeds a generator that is hours old before it uses it, so
/// one that a runner made before the snapshot never gives two clones the same bytes.
const BOOT_TIME: u64 = 1_704_153_600 * 1_000_000_000;

const SYSCTLS: [(&str, &str); 8] = [
    // Housekeeping timers would otherwise fall due in the middle of runs.
    ("vm/stat_interval", "86400"),
    ("vm/compaction_proactiveness", "0"),
    ("vm/dirty_writeback_centisecs", "0"),
    // Nobody reads these reports, and they delay the status.
    ("vm/oom_dump_tasks", "0"),
    ("debug/exception-trace", "0"),
    // The default shrinks with memory, to less than an image may allow.
    ("kernel/threads-max", "32768"),
    // Nothing else listens here, so any port is the user's, and so is ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 65535"),
];

pub(crate) fn set_up(settings: &Settings) -> io::Result<()> {
    reset_time()?;
    freezer::set_up().to("set up the freezer")?;
    enter_root(settings)?;
    for (name, value) in SYSCTLS {
        match fs::write(format!("/proc/sys/{name}"), value) {
            // The kernel for one vCPU has no per-CPU statistics to gather.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.to(format_args!("set {name}"))?,
        }
    }
    sys::allow_processes(settings.processes).to("raise the limit on processes")?;
    sys::bring_loopback_up().to("bring the loopback interface up")?;
    link_standard_streams().to("fill /dev")?;

    mount_on("tmpfs", "/run/oncevm", MS_NOSUID | MS_NODEV | MS_NOATIME, "mode=0755,size=50%")?;
    let [user, group] = settings.user;
    for folder in [paths::WORKSPACE, paths::HOME, paths::JOB] {
        make_folder(folder, 0o755)?;
        chown(folder, Some(user), Some(group)).to(format_args!("give {folder} to the user"))?;
    }
    make_folder("/tmp", 0o1777)?;
    if let Some(links) = &settings.volume_links {
        fs::create_dir_all(paths::PACKAGES)?;
        mount("/dev/vdb", paths::PACKAGES, "erofs", MS_RDONLY | MS_NOSUID | MS_NODEV, "")?;
        for (path, target) in links {
            Path::new(path).parent().map(fs::create_dir_all).transpose()?;
            // The image may have a link of its own there.
            let _ = fs::remove_file(path);
            symlink(target, path).to(format_args!("link {path}"))?;
        }
    }
    make_folder(paths::RUNNER, 0o755)?;
    for (name, text) in &settings.runner_files {
        fs::write(Path::new(paths::RUNNER).join(name), text).to("write the runner")?;
    }
    Ok(())
}

pub(crate) fn reset_time() -> io::Result<()> {
    sys::set_time(BOOT_TIME).to("set the time")
}

/// The root is the read-only disk under a tmpfs or a scratch disk, whose size caps what is written.
fn enter_root(settings: &Settings) -> io::Result<()> {
    let plain = MS_NOSUID | MS_NODEV;
    mount_on("devtmpfs", "/dev", MS_NOSUID, "")?;
    make_folder("/image", 0o755)?;
    mount("/dev/vda", "/image", "erofs", MS_RDONLY | plain, "")?;
    mount_on("tmpfs", "/writable", plain, &format!("size={}m", settings.writable_mib))?;
    make_folder("/writable/shm", 0o1777)?;
    make_folder("/dev/shm", 0o755)?;
    mount("/writable/shm", "/dev/shm", "", MS_BIND, "")?;
    if settings.has_scratch_disk {
        let disk = if settings.volume_links.is_some() { "/dev/vdc" } else { "/dev/vdb" };
        mount(disk, "/writable", "ext4", plain | MS_NOATIME, "noinit_itable,nobarrier")?;
    }
    make_folder("/writable/upper", 0o755)?;
    make_folder("/writable/work", 0o700)?;
    let layers = "lowerdir=/image,upperdir=/writable/upper,workdir=/writable/work";
    mount_on("overlay", "/new", plain | MS_NOATIME, &format!("{layers},redirect_dir=on,xino=on"))?;

    mount_on("proc", "/new/proc", plain, "")?;
    mount_on("devpts", "/dev/pts", MS_NOSUID, "mode=0620,ptmxmode=0666")?;
    fs::create_dir_all("/new/dev")?;
    mount("/dev", "/new/dev", "", MS_MOVE, "")?;

    let outside = fs::File::open("/")?;
    std::env::set_current_dir("/new")?;
    mount(".", "/", "", MS_MOVE, "")?;
    chroot(".").to("enter the root")?;
    sys::enter_folder(&outside)
}

fn link_standard_streams() -> io::Result<()> {
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount_on(kind: &str, target: &str, flags: libc::c_ulong, options: &str) -> io::Result<()> {
    fs::create_dir_all(target).to(format_args!("make {target}"))?;
    mount(kind, target, kind, flags, options)
}

fn make_folder(path: &str, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .to(format_args!("make {path}"))
}
