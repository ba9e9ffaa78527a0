//! A build's context that comes as an archive.

use std::io::{self, Read};
use std::path::Path;

use crate::root::foreign::{Unpacker, compression};
use crate::root::tree::Tree;

/// Unpacks an untrusted tar file, which may be compressed, into a new directory. It takes the
/// unpacked size from `room`, and fails if that runs out.
pub fn unpack_context(archive: impl Read, directory: &Path, room: &mut u64) -> io::Result<()> {
    let (tree, mut tar) = (Tree::new(directory.into()), compression::decoded(archive)?.take(*room));
    let outcome = Unpacker::new(&tree)?.keeping_times().refusing_sparse().files(&mut tar);
    *room = tar.limit();
    if *room == 0 {
        Err(io::Error::other("they are larger than the ceiling on a disk"))
    } else {
        outcome
    }
}
