//! A golden snapshot is a cache.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use oncevm_executor::Executor;

use crate::support::*;

#[test]
#[ignore = "boots three times"]
fn a_damaged_snapshot_is_made_again() {
    let image = python_variant("test-damaged", |machine| machine.memory_mib = 96);
    let answer = || {
        let executor = Executor::builder().start().unwrap();
        executor.run(python("print(6 * 7)").image(image)).unwrap().stdout
    };
    assert_eq!(answer(), "42\n");
    let open = |name| {
        let path = snapshot_spec(image).snapshot().join(name);
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        File::options().write(true).open(path)
    };

    open("memory").unwrap().set_len(1 << 20).unwrap();
    assert!(snapshot_spec(image).open().is_err());
    assert_eq!(answer(), "42\n");

    open("state").unwrap().write_all_at(b"damage", 100).unwrap();
    assert!(snapshot_spec(image).open().is_err());
    assert_eq!(answer(), "42\n");

    let snapshot = snapshot_spec(image).snapshot().to_owned();
    store().remove(image).unwrap();
    assert!(!fs::exists(snapshot).unwrap());
}
