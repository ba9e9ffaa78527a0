//! A store on a small tmpfs, in a mount namespace of the test's own.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::fixture::*;

struct SmallDisk {
    fixture: Fixture,
    /// It keeps the namespace until its input is closed.
    keeper: Child,
    /// The store, as seen from outside.
    store: PathBuf,
}

impl SmallDisk {
    fn new() -> Self {
        let mut fixture = Fixture::new("");
        let script = "mount -t tmpfs -o size=96m small \"$0\" && echo && read -r line";
        let mut keeper = Command::new("unshare");
        keeper.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(fixture.path("store"));
        let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        keeper.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let (pid, dir) = (keeper.id(), fixture.path("").display().to_string());
        let enter = ["nsenter", "--user", "--mount", "--preserve-credentials", "--target"];
        fixture.wrapper = enter.map(String::from).into();
        fixture.wrapper.extend([pid.to_string(), "env".into(), "-C".into(), dir.clone()]);
        Self { fixture, keeper, store: format!("/proc/{pid}/root{dir}store").into() }
    }

    fn leave_free(&self, bytes: u64) {
        let mut filler = File::options().append(true).create(true).open(self.filler()).unwrap();
        let full = io::copy(&mut io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        filler.set_len(filler.metadata().unwrap().len() - bytes).unwrap();
    }

    /// Named so that it does not count among the store's files.
    fn filler(&self) -> PathBuf {
        self.store.join("ballast.lock")
    }

    /// Runs `arguments` with more and more free space until they succeed. No failure may change the
    /// store.
    fn retry_with_more_space(&self, arguments: &[&str], rooms_kib: impl IntoIterator<Item = u64>) {
        let before = files(&self.store);
        for (failures, kib) in rooms_kib.into_iter().enumerate() {
            self.leave_free(kib << 10);
            let output = self.fixture.call(arguments);
            assert!(children(&self.store.join("tmp")).is_empty(), "{kib} KiB");
            if output.code == 0 {
                return assert!(failures > 0);
            }
            let message = output.stderr.to_lowercase();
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
    disk.retry_with_more_space(IMPORT, rooms_kib());
    fs::write(disk.fixture.path("tiny/more"), "more").unwrap();
    disk.retry_with_more_space(BUILD_DISK, rooms_kib());
    assert_eq!(files(&disk.store).len(), 4);
}

#[test]
#[ignore = "boots twice"]
fn a_run_without_room_is_never_wrong_and_the_next_with_room_succeeds() {
    let disk = SmallDisk::new();
    disk.fixture.succeed(IMPORT);
    disk.retry_with_more_space(RUN, [2 << 10, 64 << 10]);
    // On a tmpfs, even reading a hole of the snapshot takes room.
    disk.leave_free(0);
    assert!(disk.fixture.run().unwrap_err().contains("No space left"));
    fs::remove_file(disk.filler()).unwrap();
    disk.fixture.run().unwrap();
}
