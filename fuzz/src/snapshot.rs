//! A snapshot's state file, and the stream in which a worker sends a snapshot.

use std::fs;

use oncevm_snapshot::{Snapshot, ram_ranges, receive, send};
use oncevm_test_driver::model::Choices;
use oncevm_test_driver::model::saved::edit;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

const PAGE: usize = 4096;

/// A state file opens only if it is whole, and describes the memory file beside it.
pub(crate) fn check_state_file(choices: &mut Choices<'_>) {
    let memory = [7; PAGE];
    let len = choices.below(32);
    let mut state = state_file(&memory, choices.bytes(len), [0; 8]);
    edit(&mut state, choices);
    if choices.one_in(2)
        && let Some((body, checksum)) = state.split_last_chunk_mut()
    {
        *checksum = crc32fast::hash(body).to_le_bytes();
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("state"), &state).unwrap();
    fs::write(dir.path().join("memory"), memory).unwrap();

    // Without a disk or changes, any checksums of those will do.
    let expected = state.split_last_chunk::<20>().and_then(|(start, end)| {
        let (machine, checksums) = (start.get(32..)?, *end.first_chunk()?);
        (state == state_file(&memory, machine, checksums)).then_some(machine)
    });
    assert_eq!(Snapshot::open(dir.path()).as_ref().map(Snapshot::machine).ok(), expected);
}

fn state_file(memory: &[u8], machine: &[u8], other_checksums: [u8; 8]) -> Vec<u8> {
    let fields: [&[u8]; 7] = [
        b"ONCEVMSS\x02\0\0\0",
        &crc32fast::hash(memory).to_le_bytes(),
        &(memory.len() as u64).to_le_bytes(),
        &(machine.len() as u64).to_le_bytes(),
        machine,
        &other_checksums,
        &[0; 8],
    ];
    let body = fields.concat();
    [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()
}

/// A stream makes exactly the files that it describes, or else nothing that opens.
pub(crate) fn check_stream(choices: &mut Choices<'_>) {
    let memory_size = PAGE * choices.pick(&[2, 2, 2, 49]);
    let disk_size = choices.pick(&[Some(1024), None]);
    let sizes = [memory_size, disk_size.unwrap_or(0)];
    let stream = records(sizes, choices);

    let dir = tempfile::tempdir().unwrap();
    let disk_size = disk_size.map(|size| size as u64);
    let outcome = receive(&stream[..], dir.path(), None, memory_size as u64, disk_size);
    let files = ["memory", "disk"].map(|name| fs::read(dir.path().join(name)).unwrap_or_default());
    assert_eq!(files.each_ref().map(Vec::len), sizes);
    let Some((expected, machine)) = replay(&stream, sizes) else {
        return assert!(outcome.is_err() && Snapshot::open(dir.path()).is_err());
    };
    outcome.unwrap();
    assert!(files == expected);
    let checksums = u64::from(crc32fast::hash(&files[1])).to_le_bytes();
    assert!(
        fs::read(dir.path().join("state")).unwrap() == state_file(&files[0], machine, checksums)
    );
    let snapshot = Snapshot::open(dir.path()).unwrap();
    assert_eq!(snapshot.open_disk(1024).is_ok(), disk_size.is_some());

    if choices.one_in(4) {
        let (memory, mut again) = (snapshot.map().unwrap(), Vec::new());
        let disk = disk_size.map(|_| Ok((0, files[1].clone())));
        let all = ram_ranges(memory_size as u64).collect();
        send(&mut again, machine, (&memory, None, all), disk.into_iter()).unwrap();
        assert!(replay(&again, sizes) == Some((expected, machine)));
        memory.write_slice(b"private", GuestAddress(0)).unwrap();
        snapshot.verify().unwrap();
        check_changes(&snapshot, &memory, choices);
    }
}

/// The stream of a clone gives its memory, and a damaged one nothing larger that cannot be mapped.
fn check_changes(origin: &Snapshot, memory: &GuestMemoryMmap, choices: &mut Choices<'_>) {
    let (size, mut stream) = (memory.last_addr().0 + 1, Vec::new());
    let written = ram_ranges(PAGE as u64).collect();
    send(&mut stream, b"", (memory, Some(&origin.origin()), written), [].into_iter()).unwrap();
    let is_whole = choices.one_in(4);
    if !is_whole {
        edit(&mut stream, choices);
    }
    let dir = tempfile::tempdir().unwrap();
    let outcome = receive(&stream[..], dir.path(), Some(origin), size, None);
    assert!(fs::metadata(dir.path().join("changes")).map_or(0, |it| it.len()) <= size);
    let mapped = Snapshot::open(dir.path()).and_then(|it| it.map());
    assert_eq!(outcome.is_ok(), mapped.is_ok());
    if is_whole {
        assert_eq!(&mapped.unwrap().read_obj::<[u8; 7]>(GuestAddress(0)).unwrap(), b"private");
    }
}

/// Records that are mostly in order.
fn records(sizes: [usize; 2], choices: &mut Choices<'_>) -> Vec<u8> {
    let (mut stream, mut ends) = (Vec::new(), sizes.map(|_| 0u64));
    for left in (0..=choices.below(8)).rev() {
        let kind = if left == 0 { 2 } else { choices.pick(&[0, 1]) };
        let kind: u8 = choices.mostly(kind, &[2, 3, 255]);
        let len = choices.below(16);
        let bytes = choices.bytes(len);
        let (end, size) = (&mut ends[usize::from(kind % 2)], sizes[usize::from(kind % 2)] as u64);
        let skip = choices.pick(&[0, size / 4, size / 2]);
        let offset = choices.near(&[end.wrapping_add(skip), size.wrapping_sub(len as u64)]);
        let len = choices.mostly(bytes.len() as u64, &[1 << 20, 16 << 20, u64::MAX]);
        *end = offset.wrapping_add(len);
        stream.extend([&[kind][..], &offset.to_le_bytes(), &len.to_le_bytes(), bytes].concat());
    }
    if choices.one_in(8) {
        edit(&mut stream, choices);
    }
    stream
}

/// The memory, the disk and the machine that a stream describes, if it is valid.
fn replay(mut stream: &[u8], sizes: [usize; 2]) -> Option<([Vec<u8>; 2], &[u8])> {
    let (mut files, mut ends) = (sizes.map(|size| vec![0; size]), [0; 2]);
    loop {
        let header = stream.split_off(..17)?;
        let number = |at: usize| usize::from_le_bytes(header[at..at + 8].try_into().unwrap());
        let (kind, offset) = (usize::from(header[0]), number(1));
        let bytes = stream.split_off(..number(9))?;
        if kind == 2 {
            return Some((files, bytes));
        }
        if bytes.is_empty() || offset < *ends.get(kind)? {
            return None;
        }
        files[kind].get_mut(offset..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
        ends[kind] = offset + bytes.len();
    }
}
