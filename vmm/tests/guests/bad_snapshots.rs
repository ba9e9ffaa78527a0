//! A snapshot that is damaged, or does not fit, is an error that names the cause.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use oncevm_snapshot::Snapshot;

use crate::code::{HALT, SPIN};
use crate::harness::{Guest, Saved, assert_refused, host, lettered_disk};

fn saved() -> Saved {
    Guest::run(&HALT).save()
}

fn for_writing(saved: &Saved, file: &str) -> File {
    fs::set_permissions(saved.path(file), Permissions::from_mode(0o600)).unwrap();
    File::options().write(true).open(saved.path(file)).unwrap()
}

fn flip(saved: &Saved, file: &str, at: usize) {
    for_writing(saved, file).write_all_at(&[!saved.read(file)[at]], at as u64).unwrap();
}

/// A snapshot whose checksums are right, around a changed machine state.
fn rewritten(change: impl FnOnce(&mut Vec<u8>)) -> Saved {
    let snapshot = Snapshot::open(saved().0.path()).unwrap();
    let mut machine = snapshot.machine().to_vec();
    change(&mut machine);
    let dir = tempfile::tempdir().unwrap();
    oncevm_snapshot::write(dir.path(), &machine, &snapshot.map().unwrap()).unwrap();
    Saved(dir)
}

#[test]
fn a_missing_file_is_named() {
    for file in ["state", "memory"] {
        let saved = saved();
        fs::remove_file(saved.path(file)).unwrap();
        assert_refused(saved.open([]), &format!("{}: No such file", saved.path(file).display()));
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for (file, words) in [("state", "it is truncated"), ("memory", "it has 4096 bytes instead of")]
    {
        let saved = saved();
        for_writing(&saved, file).set_len(4096).unwrap();
        assert_refused(saved.open([]), &format!("{file} is unusable: {words}"));
    }
}

#[test]
fn memory_that_is_cut_after_opening_is_an_error_and_not_sigbus() {
    let saved = saved();
    let template = saved.template();
    for_writing(&saved, "memory").set_len(0).unwrap();
    assert_refused(Guest::restore(&template), "it has 0 bytes instead of 2097152");
    assert_refused(template.verify(), "it has 0 bytes instead of 2097152");
}

#[test]
fn a_changed_byte_is_refused() {
    for file in ["state", "memory"] {
        let saved = saved();
        flip(&saved, file, 4000);
        assert_refused(saved.open([]), &format!("{file} is unusable: its checksum does not match"));
    }
}

#[test]
fn the_memory_of_another_snapshot_is_refused() {
    let mut other = Guest::run(&SPIN);
    other.wait_for_console(|text| text == ".");
    let (saved, other) = (saved(), other.save());
    fs::rename(other.path("memory"), saved.path("memory")).unwrap();
    assert_refused(saved.open([]), "memory is unusable: its checksum does not match");
}

#[test]
fn another_machine_version_is_refused() {
    assert_refused(rewritten(|machine| machine[0] = 99).open([]), "it has machine version 99");
}

#[test]
fn a_snapshot_from_another_host_is_refused() {
    let host = host();
    let ours = host.fingerprint().as_bytes();
    let saved = rewritten(|machine| {
        let at = machine.windows(ours.len()).position(|text| text == ours).unwrap();
        machine[at] = b'?';
    });
    assert_refused(saved.open([]), "it was made on \"?");
}

#[test]
fn a_machine_state_that_does_not_decode_is_refused() {
    for length in [0, 1, 200, 3000] {
        let saved = rewritten(|machine| machine.truncate(length));
        assert_refused(saved.open([]), "its machine state cannot be read");
    }
}

#[test]
fn disks_of_another_number_size_or_order_are_refused() {
    let saved =
        Guest::run_with(&HALT, |config| config.disk(lettered_disk(1)).disk(lettered_disk(2)))
            .save();
    let open = |sizes: &[u8]| saved.open(sizes.iter().copied().map(lettered_disk));
    for sizes in [&[][..], &[1], &[1, 3], &[2, 1], &[1, 2, 2]] {
        assert_refused(open(sizes), "needs disks of [512, 1024] bytes, and was given");
    }
    open(&[1, 2]).unwrap();
}
