//! Per-tenant snapshots. Each is stored next to the shared snapshot of its image or volume, and is
//! pruned and removed in the same way.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::snapshots::{TENANT_PREFIX, last_use, record_use, tenant_of};
use super::volumes::VOLUMES;
use super::{SNAPSHOTS, Store};
use crate::digest::file_name;
use crate::host::files;
use crate::{Error, SnapshotSlot};

/// A symlink in a shared snapshot, whose target names the only tenant that has used it.
const RESERVATION: &str = "reserved";

impl SnapshotSlot {
    /// The slot of this tenant, whose name may be any text, for the same image and key.
    pub fn for_tenant(&self, tenant: &str) -> SnapshotSlot {
        let key = self.path.file_name().unwrap_or_default().display();
        let path = self.path.with_file_name(format!("{TENANT_PREFIX}{}-{key}", file_name(tenant)));
        record_use(&path);
        SnapshotSlot { store: self.store.clone(), path }
    }

    /// Reserves the snapshot for `tenant`, and returns false if another tenant has it. A
    /// reservation holds across processes until the snapshot is rebuilt. A read-only store allows
    /// every tenant.
    pub fn reserve_for(&self, tenant: &str) -> bool {
        let (link, name) = (self.path.join(RESERVATION), file_name(tenant));
        let refusal = symlink(&name, &link).err().map(|error| error.kind());
        fs::read_link(&link).map_or(
            matches!(refusal, Some(ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)),
            |holder| holder == Path::new(&name),
        )
    }
}

impl Store {
    /// The tenant snapshots to evict so that `max` remain. `newest` is never evicted.
    ///
    /// Each is the least recently used snapshot of the tenant that has the most. `used_at` may give
    /// a more precise time of last use than the store has.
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

/// The space that a volume's snapshots take for all tenants but this one.
pub(super) fn other_tenants_usage(volume: &Path, tenant: &str) -> u64 {
    let (own, all) = (file_name(tenant), files::children(&volume.join(SNAPSHOTS)));
    let others = all.iter().flatten().filter(|path| tenant_of(path).is_some_and(|it| it != own));
    others.map(|path| files::disk_usage(path)).sum()
}

fn choose_surplus(mut all: Vec<(SystemTime, PathBuf)>, max: usize, newest: &Path) -> Vec<PathBuf> {
    let mut surplus = Vec::new();
    while all.len() > max {
        let mut counts = HashMap::new();
        for (_, path) in &all {
            *counts.entry(tenant_of(path)).or_insert(0) += 1;
        }
        // On a tie, evict from the tenant that is adding a snapshot.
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
            .zip(names.split(' ').map(|name| PathBuf::from(format!("{TENANT_PREFIX}{name}"))))
            .collect();
        let newest = all.last().unwrap().1.clone();
        let chosen = choose_surplus(all, max, &newest);
        let names = chosen.iter().map(|path| &path.to_str().unwrap()[TENANT_PREFIX.len()..]);
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn other_tenants_usage_excludes_own_and_shared_snapshots() {
        let directory = tempfile::tempdir().unwrap();
        let (store, volume) = (Store::open(directory.path()).unwrap(), directory.path());
        let slot = store.slot_in(&volume.join(SNAPSHOTS), "key");
        for snapshot in [slot.for_tenant("a").path, slot.path] {
            fs::create_dir_all(&snapshot).unwrap();
            fs::write(snapshot.join("memory"), [1; 1 << 16]).unwrap();
            files::sync_tree(&snapshot).unwrap();
        }
        assert_eq!(other_tenants_usage(volume, "a"), 0);
        assert!(other_tenants_usage(volume, "b") > 0);
    }

    #[test]
    fn evicts_from_the_tenant_with_the_most_snapshots() {
        assert_eq!(surplus(3, "a-1 b-1 b-2"), "");
        assert_eq!(surplus(3, "a-1 b-1 b-2 b-3 b-4"), "b-1 b-2");
        assert_eq!(surplus(3, "a-1 a-2 b-1 b-2"), "b-1");
        assert_eq!(surplus(3, "c-1 a-1 a-2 b-1"), "a-1");
        assert_eq!(surplus(2, "c-1 a-1 b-1"), "c-1");
        assert_eq!(surplus(1, "a-1 a-2 b-1"), "a-1 a-2");
    }
}
