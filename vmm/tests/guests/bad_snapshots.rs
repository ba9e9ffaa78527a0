//! A snapshot that is damaged, or does not fit, is an error that names the cause. The snapshot
//! crate tests each kind of damage to the files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use oncevm_snapshot::Snapshot;

use crate::code::HALT;
use crate::harness::{Guest, Saved, assert_refused, host, lettered_disk};

fn saved() -> Saved {
    Guest::run(&HALT).save()
}

/// A snapshot whose checksums are right, around a changed machine state.
pub(crate) fn rewritten(change: impl FnOnce(&mut Vec<u8>)) -> Saved {
    let snapshot = Snapshot::open(saved().0.path()).unwrap();
    let mut machine = snapshot.machine().to_vec();
    change(&mut machine);
    let dir = tempfile::tempdir().unwrap();
    oncevm_snapshot::write(dir.path(), &machine, &snapshot.map().unwrap(), None).unwrap();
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
fn memory_that_is_cut_after_opening_is_an_error_and_not_sigbus() {
    let saved = saved();
    let template = saved.template();
    fs::set_permissions(saved.path("memory"), Permissions::from_mode(0o600)).unwrap();
    fs::write(saved.path("memory"), "").unwrap();
    assert_refused(Guest::restore(&template), "it has 0 bytes instead of 2097152");
    assert_refused(template.verify(), "it has 0 bytes instead of 2097152");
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
