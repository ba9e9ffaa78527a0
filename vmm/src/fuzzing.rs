//! The entry point for `fuzz/`, which runs without KVM.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use vm_memory::GuestMemoryMmap;

use crate::bus::Devices;
use crate::disk::HostDisk;
use crate::saved::SavedVm;

/// Decodes a saved machine and restores its devices, with `file` behind every disk.
///
/// Returns its encoding as it was decoded, and as it is saved again.
pub fn reload(bytes: &[u8], file: Arc<File>, memory: &GuestMemoryMmap) -> Option<[Vec<u8>; 2]> {
    let mut saved: SavedVm = postcard::from_bytes(bytes).ok()?;
    let decoded = saved.encode("").ok()?;
    let mut disks = HostDisk::read_only(std::slice::from_ref(&file)).ok()?;
    saved.devices.check_disks(&disks).ok()?;
    if let Some(state) = saved.devices.scratch.clone() {
        disks.push(HostDisk::scratch(state, file.clone(), file).ok()?);
    }
    let (channel, _peer) = UnixStream::pair().ok()?;
    saved.devices = Devices::restore(&saved.devices, channel, disks, memory).ok()?.save();
    Some([decoded, saved.encode("").ok()?])
}
