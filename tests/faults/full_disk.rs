//! A store on a small tmpfs, in a mount namespace of the test's own.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::site::*;

struct SmallDisk {
    site: Site,
    /// It keeps the namespace until its input is closed.
    keeper: Child,
    /// The store, as seen from outside.
    store: PathBuf,
}

impl SmallDisk {
    fn new() -> Self {
        let mut site = Site::new("");
        let script = "mount -t tmpfs -o size=96m small \"$0\" && echo && read -r line";
        let mut keeper = Command::new("unshare");
        keeper.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(site.path("store"));
        let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        keeper.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let (pid, folder) = (keeper.id(), site.path("").display().to_string());
        let enter = ["nsenter", "--user", "--mount", "--preserve-credentials", "--target"];
        site.wrapper = enter.map(String::from).into();
        site.wrapper.extend([pid.to_string(), "env".into(), "-C".into(), folder.clone()]);
        Self { site, keeper, store: format!("/proc/{pid}/root{folder}store").into() }
    }

    fn leave_free(&self, bytes: u64) {
        let mut ballast = File::options().append(true).create(true).open(self.ballast()).unwrap();
        let full = io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        ballast.set_len(ballast.metadata().unwrap().len() - bytes).unwrap();
    }

    /// Named so that it does not count among the store's files.
    fn ballast(&self) -> PathBuf {
        self.store.join("ballast.lock")
    }

    /// Gives `arguments` ever more room until they succeed. No failure may change the store's files.
    fn squeeze(&self, arguments: &[&str], rooms_kib: impl IntoIterator<Item = u64>) {
        let before = files(&self.store);
        for (failures, kib) in rooms_kib.into_iter().enumerate() {
            self.leave_free(kib << 10);
            let output = self.site.call(arguments);
            assert!(children(&self.store.join("tmp")).is_empty(), "{kib} KiB");
            if output.status.success() {
                return assert!(failures > 0);
            }
            let message = String::from_utf8_lossy(&output.stderr).to_lowercase();
            assert!(message.contains("no space left"), "{kib} KiB: {message}");
            assert_eq!(files(&self.store), before, "{kib} KiB");
        }
        panic!("it never had room");
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.keeper.wait();
    }
}

#[test]
fn an_import_or_a_build_without_room_says_so_and_changes_nothing() {
    let disk = SmallDisk::new();
    let rooms_kib = || [0].into_iter().chain((2..16).map(|power| 1 << power));
    disk.squeeze(IMPORT, rooms_kib());
    fs::write(disk.site.path("tiny/more"), "more").unwrap();
    disk.squeeze(BUILD_DISK, rooms_kib());
    assert_eq!(files(&disk.store).len(), 4);
}

#[test]
#[ignore = "boots twice"]
fn a_run_without_room_is_never_wrong_and_the_next_with_room_succeeds() {
    let disk = SmallDisk::new();
    disk.site.succeed(IMPORT);
    disk.squeeze(RUN, [2 << 10, 64 << 10]);
    // On a tmpfs, even reading a hole of the snapshot takes room.
    disk.leave_free(0);
    assert!(disk.site.run().unwrap_err().contains("No space left"));
    fs::remove_file(disk.ballast()).unwrap();
    disk.site.run().unwrap();
}
