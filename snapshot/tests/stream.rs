//! Snapshots that arrive as a stream.

use std::os::unix::fs::MetadataExt;
use std::{fs, iter};

use oncevm_snapshot::{Snapshot, end_of_ram, ram_ranges, receive, send};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const SIZE: u64 = 4 << 20;

fn stream() -> Vec<u8> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE as usize)]).unwrap();
    for at in [4096, 20_000, (3 << 20) - 2] {
        memory.write_slice(b"text", GuestAddress(at)).unwrap();
    }
    let mut bytes = Vec::new();
    send(
        &mut bytes,
        b"machine",
        (&memory, None, ram_ranges(SIZE).collect()),
        [Ok((512, b"disk".to_vec()))].into_iter(),
    )
    .unwrap();
    bytes
}

#[test]
fn what_was_sent_opens_with_the_checksum_of_the_whole_memory() {
    let dir = tempfile::tempdir().unwrap();
    receive(&*stream(), dir.path(), None, SIZE, Some(1024)).unwrap();
    let [state, memory, disk] =
        ["state", "memory", "disk"].map(|name| fs::read(dir.path().join(name)).unwrap());
    assert_eq!(state[12..16], crc32fast::hash(&memory).to_le_bytes());
    assert_eq!([&memory[20_000..][..4], &disk[512..516]], [b"text", b"disk"]);

    let snapshot = Snapshot::open(dir.path()).unwrap();
    assert_eq!(snapshot.machine(), b"machine");
    snapshot.open_disk(1024).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
    snapshot.open_disk(1024).unwrap();
    fs::remove_file(dir.path().join("disk")).unwrap();
    fs::write(dir.path().join("disk"), [1; 1024]).unwrap();
    assert!(snapshot.open_disk(1024).unwrap_err().to_string().contains("checksum"));
}

/// Saves a clone of `origin` that has written each value at its address.
fn changed(origin: &Snapshot, end: u64, writes: &[(u64, u32)]) -> (tempfile::TempDir, Snapshot) {
    let (memory, mut bytes, dir) =
        (origin.map().unwrap(), Vec::new(), tempfile::tempdir().unwrap());
    for (at, value) in writes {
        memory.write_obj(*value, GuestAddress(*at)).unwrap();
    }
    let pages = writes.iter().map(|(at, _)| at / 4096 * 4096).map(|at| at..at + 4096).collect();
    send(&mut bytes, b"", (&memory, Some(&origin.origin()), pages), iter::empty()).unwrap();
    receive(&*bytes, dir.path(), Some(origin), end, None).unwrap();
    let snapshot = Snapshot::open(dir.path()).unwrap();
    (dir, snapshot)
}

#[test]
fn a_clone_stores_only_its_changes_and_those_of_earlier_clones() {
    let (end, high) = (end_of_ram(64 << 30), 60 << 30);
    let ranges = ram_ranges(end).map(|it| (GuestAddress(it.start), (it.end - it.start) as usize));
    let memory = GuestMemoryMmap::from_ranges(&Vec::from_iter(ranges)).unwrap();
    let (mut bytes, base) = (Vec::new(), tempfile::tempdir().unwrap());
    for at in [0, 4, 1 << 20, high] {
        memory.write_obj(1_u32, GuestAddress(at)).unwrap();
    }
    let written = vec![0..2 << 20, high..high + 4096];
    send(&mut bytes, b"", (&memory, None, written), iter::empty()).unwrap();
    receive(&*bytes, base.path(), None, end, None).unwrap();

    let golden = Snapshot::open(base.path()).unwrap();
    let (first_dir, first) = changed(&golden, end, &[(4, 2), (1 << 20, 0)]);
    let inode = |dir: &tempfile::TempDir| dir.path().join("memory").metadata().unwrap().ino();
    assert_eq!(inode(&first_dir), inode(&base));
    // The shared file then has no name left, and is copied.
    drop((base, first_dir));
    let (dir, second) = changed(&first, end, &[(end - 4, 3)]);
    second.verify().unwrap();
    assert_eq!(dir.path().join("changes").metadata().unwrap().len(), 3 * 4096);
    let memory = second.map().unwrap();
    let values =
        [0, 4, 1 << 20, high, end - 4].map(|at| memory.read_obj::<u32>(GuestAddress(at)).unwrap());
    assert_eq!(values, [1, 2, 0, 1, 3]);

    fs::remove_file(dir.path().join("changes")).unwrap();
    assert!(Snapshot::open(dir.path()).unwrap_err().to_string().contains("changes: No such file"));
}

#[test]
fn the_changes_of_another_snapshot_are_refused() {
    let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE as usize)]).unwrap();
    oncevm_snapshot::write(dirs[0].path(), b"", &memory, None).unwrap();
    receive(&*stream(), dirs[1].path(), None, SIZE, Some(1024)).unwrap();
    let [empty, other] = [0, 1].map(|index| Snapshot::open(dirs[index].path()).unwrap());
    let mut bytes = Vec::new();
    send(&mut bytes, b"", (&memory, Some(&empty.origin()), Vec::new()), iter::empty()).unwrap();
    let error = receive(&*bytes, dirs[2].path(), Some(&other), SIZE, None).unwrap_err();
    assert!(
        error.to_string().contains("another snapshot") && Snapshot::open(dirs[2].path()).is_err()
    );
}

#[test]
fn a_sender_cannot_pass_the_sizes_go_back_or_stop_short() {
    let record = |kind: u8, offset: u64, length: u64| {
        [&[kind][..], &offset.to_le_bytes(), &length.to_le_bytes(), &[7]].concat()
    };
    let whole = stream();
    for (bytes, disk) in [
        (record(0, SIZE, 1), None),
        (record(0, u64::MAX, 1), None),
        (record(0, 0, 0), None),
        ([record(0, 9, 1), record(0, 9, 1)].concat(), None),
        (record(2, 0, u64::MAX), None),
        (record(3, 0, 1), None),
        (whole.clone(), None),
        (whole.clone(), Some(515)),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let error = receive(&*bytes, dir.path(), None, SIZE, disk).unwrap_err().to_string();
        assert!(error.contains("out of place") && Snapshot::open(dir.path()).is_err());
    }
    let dir = tempfile::tempdir().unwrap();
    assert!(receive(&whole[..whole.len() - 1], dir.path(), None, SIZE, Some(1024)).is_err());
}

#[test]
fn a_directory_that_fails_leaves_the_stream_at_its_end() {
    let bytes = stream();
    let mut rest = &bytes[..];
    assert!(receive(&mut rest, "/dev/null/directory".as_ref(), None, SIZE, Some(1024)).is_err());
    assert!(rest.is_empty());
}
