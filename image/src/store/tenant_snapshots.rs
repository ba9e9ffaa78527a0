//! Snapshots that belong to one tenant. Each lies beside the common one of its image or volume,
//! so it is pruned and removed as that one is.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::lease::Claim;
use super::snapshots::{last_use, lock_path, note_use};
use super::volumes::VOLUMES;
use super::{SNAPSHOTS, Store, scratch};
use crate::host::files;
use crate::{Error, SnapshotSlot, digest};

const PREFIX: &str = "tenant-";
/// In a common snapshot: a link whose target names the one tenant that has used it.
const RESERVATION: &str = "reserved";

impl SnapshotSlot {
    /// The slot of this tenant, whose name may be any text, for the same image and key.
    pub fn for_tenant(&self, tenant: &str) -> SnapshotSlot {
        let key = self.path.file_name().unwrap_or_default().display();
        let path = self.path.with_file_name(format!("{PREFIX}{}-{key}", file_name(tenant)));
        note_use(&path);
        SnapshotSlot { store: self.store.clone(), path }
    }

    /// Whether this tenant may use the snapshot: only the first that asks may, in any process,
    /// until the snapshot is made again. A read-only store can record none, and allows any.
    pub fn reserve_for(&self, tenant: &str) -> bool {
        let (link, name) = (self.path.join(RESERVATION), file_name(tenant));
        let refusal = symlink(&name, &link).err().map(|error| error.kind());
        fs::read_link(&link).map_or(
            matches!(refusal, Some(ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)),
            |holder| holder == Path::new(&name),
        )
    }

    /// Removes the snapshot, unless it has a [`Lease`](crate::Lease) on it.
    pub fn remove_unless_leased(&self) -> Result<(), Error> {
        let _lock = self.store.lock_catalog()?;
        if self.path.exists()
            && let Some(claim) = Claim::unless_leased(&self.path)?
        {
            scratch::take_away(&self.store, claim.path())?;
            files::remove(&lock_path(&self.path))?;
        }
        Ok(())
    }
}

impl Store {
    /// The tenants' snapshots that must go for `max` to remain, among them `newest`.
    ///
    /// Each is the least recently used of a tenant that has the most. `used_at` may know a
    /// snapshot's last use better than the store does.
    pub fn surplus_tenant_snapshots(
        &self,
        max: usize,
        newest: &Path,
        used_at: impl Fn(&Path) -> Option<SystemTime>,
    ) -> Result<Vec<SnapshotSlot>, Error> {
        let mut parents = files::children(&self.path.join(SNAPSHOTS))?;
        let volumes = files::children(&self.path.join(VOLUMES))?;
        parents.extend(volumes.iter().map(|volume| volume.join(SNAPSHOTS)));
        // A prune may take a directory away meanwhile.
        let children =
            parents.iter().flat_map(|parent| files::children(parent).unwrap_or_default());
        let all = children
            .filter(|path| tenant_of(path).is_some() && path.is_dir())
            .filter_map(|path| Some((used_at(&path).or_else(|| last_use(&path))?, path)));
        let surplus = choose_surplus(all.collect(), max, newest).into_iter();
        Ok(surplus.map(|path| SnapshotSlot { store: self.clone(), path }).collect())
    }
}

/// The tenant's part of a snapshot's name. `None` for a common snapshot.
pub(super) fn tenant_of(snapshot: &Path) -> Option<&str> {
    Some(snapshot.file_name()?.to_str()?.strip_prefix(PREFIX)?.split_once('-')?.0)
}

/// The space that a volume's snapshots take for all tenants but this one.
pub(super) fn space_of_others(volume: &Path, tenant: &str) -> u64 {
    let (own, all) = (file_name(tenant), files::children(&volume.join(SNAPSHOTS)));
    let others = all.iter().flatten().filter(|path| tenant_of(path).is_some_and(|it| it != own));
    others.map(|path| files::space_taken(path)).sum()
}

fn file_name(tenant: &str) -> String {
    digest::hex(&digest::of_parts([tenant.as_bytes()])).to_owned()
}

fn choose_surplus(mut all: Vec<(SystemTime, PathBuf)>, max: usize, newest: &Path) -> Vec<PathBuf> {
    let mut surplus = Vec::new();
    while all.len() > max {
        let mut counts = HashMap::new();
        for (_, path) in &all {
            *counts.entry(tenant_of(path)).or_insert(0) += 1;
        }
        // Among equals, the tenant that asked for room gives it.
        let rank = |(used, path): &(SystemTime, PathBuf)| {
            (counts[&tenant_of(path)], tenant_of(path) == tenant_of(newest), Reverse(*used))
        };
        let others = (0..all.len()).filter(|index| all[*index].1 != newest);
        let Some(index) = others.max_by_key(|index| rank(&all[*index])) else { break };
        surplus.push(all.swap_remove(index).1);
    }
    surplus
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The names are in the order of their use, and the last has just been made.
    fn surplus(max: usize, names: &str) -> String {
        let all: Vec<_> = (0..)
            .map(|second| SystemTime::UNIX_EPOCH + Duration::from_secs(second))
            .zip(names.split(' ').map(|name| PathBuf::from(format!("{PREFIX}{name}"))))
            .collect();
        let newest = all.last().unwrap().1.clone();
        let chosen = choose_surplus(all, max, &newest);
        let names = chosen.iter().map(|path| &path.to_str().unwrap()[PREFIX.len()..]);
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_volume_counts_against_no_tenant_with_the_snapshots_of_another() {
        let directory = tempfile::tempdir().unwrap();
        let (store, volume) = (Store::open(directory.path()).unwrap(), directory.path());
        let slot = store.slot_in(&volume.join(SNAPSHOTS), "key");
        for snapshot in [slot.for_tenant("a").path, slot.path] {
            fs::create_dir_all(&snapshot).unwrap();
            fs::write(snapshot.join("memory"), [1; 1 << 16]).unwrap();
            files::sync_tree(&snapshot).unwrap();
        }
        assert_eq!(space_of_others(volume, "a"), 0);
        assert!(space_of_others(volume, "b") > 0);
    }

    #[test]
    fn the_tenant_that_has_most_gives_way() {
        assert_eq!(surplus(3, "a-1 b-1 b-2"), "");
        assert_eq!(surplus(3, "a-1 b-1 b-2 b-3 b-4"), "b-1 b-2");
        assert_eq!(surplus(3, "a-1 a-2 b-1 b-2"), "b-1");
        assert_eq!(surplus(3, "c-1 a-1 a-2 b-1"), "a-1");
        assert_eq!(surplus(2, "c-1 a-1 b-1"), "c-1");
        assert_eq!(surplus(1, "a-1 a-2 b-1"), "a-1 a-2");
    }
}
