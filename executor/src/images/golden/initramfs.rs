//! The initramfs, a cpio archive in the "newc" format. The agent is not on the root disk, so a
//! stored image keeps working when the agent changes.

use oncevm_protocol::paths;

const DIRECTORY: usize = 0o040_755;
const EXECUTABLE: usize = 0o100_755;
const FILE: usize = 0o100_600;
const CHARACTER_DEVICE: usize = 0o020_600;
const NULL: (usize, usize) = (1, 3);
const KERNEL_LOG: (usize, usize) = (1, 11);
const NO_DEVICE: (usize, usize) = (0, 0);

pub(super) fn archive(agent: &[u8], settings: &[u8]) -> Vec<u8> {
    let entries = [
        ("dev", DIRECTORY, NO_DEVICE, &[][..]),
        // There is no console, so Rust's runtime opens this as the agent's standard streams.
        ("dev/null", CHARACTER_DEVICE, NULL, &[]),
        ("dev/kmsg", CHARACTER_DEVICE, KERNEL_LOG, &[]),
        ("init", EXECUTABLE, NO_DEVICE, agent),
        (paths::SETTINGS, FILE, NO_DEVICE, settings),
        ("TRAILER!!!", 0, NO_DEVICE, &[]),
    ];
    let mut archive = Vec::new();
    for (inode, (name, mode, (major, minor), data)) in (1..).zip(entries) {
        // After the mode come uid, gid, link count and mtime. After the size comes the containing
        // device.
        let fields = [inode, mode, 0, 0, 1, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0];
        let header: String = fields.iter().map(|field| format!("{field:08x}")).collect();
        for part in [format!("070701{header}{name}\0").as_bytes(), data] {
            archive.extend_from_slice(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    }
    archive
}
