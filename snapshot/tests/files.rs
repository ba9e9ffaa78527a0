//! Snapshot files as they are written, mapped and damaged.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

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
    let dir = TempDir::new().unwrap();
    oncevm_snapshot::write(dir.path(), b"machine", &memory(), None).unwrap();
    dir
}

fn for_writing(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().write(true).open(path).unwrap()
}

fn refusal(dir: &TempDir) -> String {
    Snapshot::open(dir.path()).unwrap_err().to_string()
}

#[test]
fn clones_see_the_saved_memory_and_not_each_other() {
    let dir = saved();
    let snapshot = Snapshot::open(dir.path()).unwrap();
    assert_eq!(snapshot.machine(), b"machine");
    let (first, second) = (snapshot.map().unwrap(), snapshot.map().unwrap());
    first.write_obj(7u32, MARK).unwrap();
    assert_eq!(second.read_obj::<u32>(MARK).unwrap(), 0x1234_5678);
    drop(first);
    snapshot.verify().unwrap();
}

#[test]
fn the_files_have_the_documented_layout_modes_holes_and_stamp() {
    let dir = saved();
    let [state, memory] = ["state", "memory"].map(|name| dir.path().join(name));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    assert_eq!([&state, &memory].map(|it| it.metadata().unwrap().mode() & 0o777), [0o400; 2]);

    let checksum = crc32fast::hash(&fs::read(&memory).unwrap());
    let mut expected = b"ONCEVMSS\x02\0\0\0".to_vec();
    expected.extend(checksum.to_le_bytes());
    expected.extend(b"\0\0\x80\0\0\0\0\0\x07\0\0\0\0\0\0\0machine");
    expected.extend([0; 16]);
    expected.extend(crc32fast::hash(&expected).to_le_bytes());
    assert_eq!(fs::read(state).unwrap(), expected);

    let metadata = memory.metadata().unwrap();
    assert_eq!(metadata.len(), SIZE as u64);
    assert!(metadata.blocks() * 512 <= 256 << 10);
    assert_eq!((metadata.mtime(), metadata.mtime_nsec()), (1 + i64::from(checksum / 4), 0));
}

#[test]
fn every_cut_and_every_changed_byte_of_the_state_is_refused() {
    let dir = saved();
    let path = dir.path().join("state");
    let good = fs::read(&path).unwrap();
    for_writing(&path);
    for at in 0..good.len() {
        fs::write(&path, &good[..at]).unwrap();
        assert!(refusal(&dir).contains("state is unusable: it is truncated"));
        let mut changed = good.clone();
        changed[at] ^= 0x40;
        fs::write(&path, changed).unwrap();
        assert!(refusal(&dir).contains("state is unusable"));
    }
}

#[test]
fn a_memory_file_that_is_cut_is_refused_even_after_it_was_opened() {
    let dir = saved();
    let snapshot = Snapshot::open(dir.path()).unwrap();
    for_writing(&dir.path().join("memory")).set_len(4096).unwrap();
    assert!(refusal(&dir).contains("4096 bytes instead of 8388608"));
    assert!(snapshot.map().unwrap_err().to_string().contains("4096 bytes instead of"));
}

#[test]
fn a_write_after_opening_is_refused_and_a_touch_is_not() {
    let dir = saved();
    let snapshot = Snapshot::open(dir.path()).unwrap();
    let memory = for_writing(&dir.path().join("memory"));
    memory.set_modified(SystemTime::now()).unwrap();
    assert!(snapshot.map().is_ok());
    memory.write_all_at(b"damage", 5).unwrap();
    assert!(snapshot.map().unwrap_err().to_string().contains("checksum"));
}

#[test]
fn changed_memory_is_refused_and_a_faithful_copy_is_not() {
    let dir = saved();
    let memory = for_writing(&dir.path().join("memory"));
    memory.write_all_at(&[0], 5 << 20).unwrap();
    Snapshot::open(dir.path()).unwrap();
    memory.write_all_at(&[1], 5 << 20).unwrap();
    assert!(refusal(&dir).contains("memory is unusable: its checksum does not match"));
}

#[test]
fn a_snapshot_is_never_overwritten() {
    let dir = saved();
    assert!(oncevm_snapshot::write(dir.path(), b"other", &memory(), None).is_err());
    assert_eq!(Snapshot::open(dir.path()).unwrap().machine(), b"machine");
}

#[test]
fn every_pattern_of_zero_pages_reads_back() {
    // Runs that start, end and cross the 1 MiB chunks of the writer, and a last, partial chunk.
    let size = (2 << 20) + 3 * 4096;
    let mut bytes = vec![0; size];
    for page in [0, 2, 3, 255, 256, 511, 514] {
        bytes[page * 4096 + page % 2 * 4095] = 1;
    }
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), size)]).unwrap();
    memory.write_slice(&bytes, GuestAddress(0)).unwrap();
    let parent = TempDir::new().unwrap();
    let dir = parent.path().join("not/there/yet");
    oncevm_snapshot::write(&dir, b"", &memory, None).unwrap();
    assert!(fs::read(dir.join("memory")).unwrap() == bytes);
    Snapshot::open(&dir).unwrap().verify().unwrap();
}

#[test]
fn damage_that_keeps_the_stamp_is_found_only_by_verify() {
    let dir = saved();
    let memory = for_writing(&dir.path().join("memory"));
    let stamp = memory.metadata().unwrap().modified().unwrap();
    memory.write_all_at(&[1], 5 << 20).unwrap();
    memory.set_modified(stamp).unwrap();
    let snapshot = Snapshot::open(dir.path()).unwrap();
    assert!(snapshot.verify().unwrap_err().to_string().contains("its checksum does not match"));
}

/// A reader can meet this pair if a directory is replaced between its two opens.
#[test]
fn the_stamped_memory_of_another_snapshot_is_refused() {
    let (dir, other) = (saved(), TempDir::new().unwrap());
    let changed = memory();
    changed.write_obj(7u32, MARK).unwrap();
    oncevm_snapshot::write(other.path(), b"machine", &changed, None).unwrap();
    fs::rename(other.path().join("memory"), dir.path().join("memory")).unwrap();
    assert!(refusal(&dir).contains("memory is unusable: its checksum does not match"));
}

#[test]
fn a_foreign_newer_or_longer_state_file_is_refused() {
    let dir = saved();
    let path = dir.path().join("state");
    let good = fs::read(&path).unwrap();
    for_writing(&path);
    for (bytes, reason) in [
        ([b"SOMEFILE", &good[8..]].concat(), "it is not a oncevm state file"),
        ([&good[..8], &[3], &good[9..]].concat(), "format version 3, and this build reads 2"),
        ([&good[..24], &[0xff; 8], &good[32..]].concat(), "it is truncated"),
        ([&good[..], &[0]].concat(), "its checksum does not match"),
        ([&good[..32], b"M", &good[33..]].concat(), "its checksum does not match"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(refusal(&dir).contains(reason), "{}", refusal(&dir));
    }
}

#[test]
fn a_write_that_fails_part_way_leaves_nothing_that_opens() {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("state.draft")).unwrap();
    assert!(oncevm_snapshot::write(dir.path(), b"machine", &memory(), None).is_err());
    assert!(refusal(&dir).contains("state: No such file"));
}

#[test]
fn an_open_snapshot_outlives_its_files() {
    let snapshot = Snapshot::open(saved().path()).unwrap();
    snapshot.verify().unwrap();
    assert_eq!(snapshot.map().unwrap().read_obj::<u32>(MARK).unwrap(), 0x1234_5678);
}
