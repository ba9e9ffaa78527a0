//! Snapshot files as they are written, mapped and damaged.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use oncevm_snapshot::Snapshot;
use tempfile::TempDir;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const SIZE: usize = 8 << 20;
const MARK: GuestAddress = GuestAddress((1 << 20) - 2);

fn memory() -> GuestMemoryMmap {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE)]).unwrap();
    memory.write_obj(0x1234_5678u32, MARK).unwrap();
    memory
}

fn saved() -> TempDir {
    let folder = TempDir::new().unwrap();
    oncevm_snapshot::write(folder.path(), b"machine", &memory()).unwrap();
    folder
}

fn for_writing(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().write(true).open(path).unwrap()
}

fn refusal(folder: &TempDir) -> String {
    Snapshot::open(folder.path()).unwrap_err().to_string()
}

#[test]
fn clones_see_the_saved_memory_and_not_each_other() {
    let folder = saved();
    let snapshot = Snapshot::open(folder.path()).unwrap();
    assert_eq!(snapshot.machine(), b"machine");
    let (first, second) = (snapshot.map().unwrap(), snapshot.map().unwrap());
    first.write_obj(7u32, MARK).unwrap();
    assert_eq!(second.read_obj::<u32>(MARK).unwrap(), 0x1234_5678);
    drop(first);
    snapshot.verify().unwrap();
}

#[test]
fn zero_pages_take_no_space() {
    let metadata = fs::metadata(saved().path().join("memory")).unwrap();
    assert_eq!(metadata.len(), SIZE as u64);
    assert!(metadata.blocks() * 512 <= 256 << 10);
}

#[test]
fn the_state_file_has_the_documented_layout() {
    let folder = saved();
    let memory = fs::read(folder.path().join("memory")).unwrap();
    let mut expected = b"ONCEVMSS\x01\0\0\0".to_vec();
    expected.extend(crc32fast::hash(&memory).to_le_bytes());
    expected.extend(b"\0\0\x80\0\0\0\0\0\x07\0\0\0\0\0\0\0machine");
    expected.extend(crc32fast::hash(&expected).to_le_bytes());
    assert_eq!(fs::read(folder.path().join("state")).unwrap(), expected);
}

#[test]
fn every_cut_and_every_changed_byte_of_the_state_is_refused() {
    let folder = saved();
    let path = folder.path().join("state");
    let good = fs::read(&path).unwrap();
    for_writing(&path);
    for at in 0..good.len() {
        fs::write(&path, &good[..at]).unwrap();
        assert!(refusal(&folder).contains("state is unusable: it is cut short"));
        let mut changed = good.clone();
        changed[at] ^= 0x40;
        fs::write(&path, changed).unwrap();
        assert!(refusal(&folder).contains("state is unusable"));
    }
}

#[test]
fn a_memory_file_that_is_cut_is_refused_even_after_it_was_opened() {
    let folder = saved();
    let snapshot = Snapshot::open(folder.path()).unwrap();
    for_writing(&folder.path().join("memory")).set_len(4096).unwrap();
    assert!(refusal(&folder).contains("4096 bytes instead of 8388608"));
    assert!(snapshot.map().unwrap_err().to_string().contains("4096 bytes instead of"));
}

#[test]
fn changed_memory_is_refused_and_a_faithful_copy_is_not() {
    let folder = saved();
    let memory = for_writing(&folder.path().join("memory"));
    memory.write_all_at(&[0], 5 << 20).unwrap();
    Snapshot::open(folder.path()).unwrap();
    memory.write_all_at(&[1], 5 << 20).unwrap();
    assert!(refusal(&folder).contains("memory is unusable: its checksum does not match"));
}

#[test]
fn a_snapshot_is_never_overwritten() {
    let folder = saved();
    assert!(oncevm_snapshot::write(folder.path(), b"other", &memory()).is_err());
    assert_eq!(Snapshot::open(folder.path()).unwrap().machine(), b"machine");
}
