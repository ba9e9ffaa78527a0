//! What a build's command has on top of its root. None of it may be left in the layer.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use oncevm_protocol::build_step::Mount;
use rustix::mount::{
    MountFlags, UnmountFlags, mount, mount_bind_recursive, mount_remount, unmount,
};

use crate::error::Context;

/// Targets are absolute, and so inside the root. Sources are relative, and so outside it.
#[derive(Default)]
pub(super) struct Mounts {
    targets: Vec<PathBuf>,
    /// Mount points and their parents that the root lacked.
    created: Vec<PathBuf>,
}

impl Mounts {
    pub(super) fn add_system(&mut self) -> io::Result<()> {
        for path in ["/proc", "/sys", "/dev"] {
            self.bind(path[1..].as_ref(), path.as_ref(), true)
                .context(format_args!("mount {path}"))?;
        }
        for path in ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"] {
            // An image may have a link there that leads nowhere.
            let _ = self.bind(path[1..].as_ref(), path.as_ref(), true);
        }
        Ok(())
    }

    pub(super) fn add(&mut self, target: &Path, source: &Mount, inputs: &Path) -> io::Result<()> {
        match source {
            Mount::Input { name, is_writable } => {
                self.bind(&inputs.join(name), target, *is_writable)
            }
            Mount::Tmpfs(bytes) => {
                let size = CString::new(bytes.map(|it| format!("size={it}")).unwrap_or_default())?;
                self.create(target, true)?;
                mount("tmpfs", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*size)?;
                self.targets.push(target.into());
                Ok(())
            }
            Mount::Secret { content, owner: [user, group], mode } => {
                // This VM's own root is in memory.
                let file = PathBuf::from(format!("run/secret-{}", self.targets.len()));
                fs::write(&file, content)?;
                chown(&file, Some(*user), Some(*group))?;
                fs::set_permissions(&file, Permissions::from_mode(*mode))?;
                self.bind(&file, target, false)
            }
        }
    }

    /// A directory that was made for a mount point stays if the command has put more in it.
    pub(super) fn remove(self) {
        for target in self.targets.iter().rev() {
            let _ = unmount(target, UnmountFlags::DETACH);
        }
        for path in self.created.iter().rev() {
            let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
        }
    }

    fn bind(&mut self, source: &Path, target: &Path, is_writable: bool) -> io::Result<()> {
        self.create(target, source.metadata()?.is_dir())?;
        mount_bind_recursive(source, target)?;
        self.targets.push(target.into());
        if !is_writable {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    fn create(&mut self, target: &Path, is_dir: bool) -> io::Result<()> {
        let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
        // What is made inside another mount goes away with that.
        let is_in_root = !self.targets.iter().any(|mounted| target.starts_with(mounted));
        for path in missing.into_iter().rev() {
            match is_dir || path != target {
                true => fs::create_dir(path)?,
                false => drop(File::create_new(path)?),
            }
            self.created.extend(is_in_root.then(|| path.into()));
        }
        Ok(())
    }
}
