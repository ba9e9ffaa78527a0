//! Snapshots that arrive as a stream.

use std::fs;

use oncevm_snapshot::{Snapshot, receive, send};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const SIZE: u64 = 4 << 20;

fn stream() -> Vec<u8> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE as usize)]).unwrap();
    for at in [4096, 20_000, (3 << 20) - 2] {
        memory.write_slice(b"text", GuestAddress(at)).unwrap();
    }
    let mut bytes = Vec::new();
    send(&mut bytes, b"machine", &memory, [Ok((512, b"disk".to_vec()))].into_iter()).unwrap();
    bytes
}

#[test]
fn what_was_sent_opens_with_the_checksum_of_the_whole_memory() {
    let dir = tempfile::tempdir().unwrap();
    receive(&*stream(), dir.path(), SIZE, Some(1024)).unwrap();
    let [state, memory, disk] =
        ["state", "memory", "disk"].map(|name| fs::read(dir.path().join(name)).unwrap());
    assert_eq!(state[12..16], crc32fast::hash(&memory).to_le_bytes());
    assert_eq!([&memory[20_000..][..4], &disk[512..516]], [b"text", b"disk"]);

    let snapshot = Snapshot::open(dir.path()).unwrap();
    assert_eq!(snapshot.machine(), b"machine");
    snapshot.open_disk().unwrap().set_modified(std::time::SystemTime::now()).unwrap();
    assert!(snapshot.open_disk().unwrap_err().to_string().contains("it has changed"));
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
        let error = receive(&*bytes, dir.path(), SIZE, disk).unwrap_err().to_string();
        assert!(error.contains("out of place") && Snapshot::open(dir.path()).is_err());
    }
    let dir = tempfile::tempdir().unwrap();
    assert!(receive(&whole[..whole.len() - 1], dir.path(), SIZE, Some(1024)).is_err());
}

#[test]
fn a_directory_that_fails_leaves_the_stream_at_its_end() {
    let bytes = stream();
    let mut rest = &bytes[..];
    assert!(receive(&mut rest, "/dev/null/directory".as_ref(), SIZE, Some(1024)).is_err());
    assert!(rest.is_empty());
}
