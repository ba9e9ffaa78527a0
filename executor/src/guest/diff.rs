//! Reads a guest's file changes, within the ceilings.

use std::io::Read;
use std::sync::Arc;

use oncevm_protocol::{self as wire, Source};

use super::reading::{Entries, Listed};
use super::session::Session;
use crate::{Ceilings, Change, ChangeKind, Changes, Error, FileKind};

impl Changes {
    /// Kills every process first, so that none changes a file while it is read.
    pub(crate) fn receive_final(
        session: &Arc<Session>,
        ceilings: &Ceilings,
    ) -> Result<Self, Error> {
        Self::read(
            Entries::open(session, Source::FinalDiff(ceilings.changes_bytes, None))?,
            ceilings,
        )
    }

    pub(crate) fn receive(session: &Arc<Session>, ceilings: &Ceilings) -> Result<Self, Error> {
        Self::read(Entries::open(session, Source::Diff(ceilings.changes_bytes))?, ceilings)
    }

    pub(crate) fn read(mut entries: Entries, ceilings: &Ceilings) -> Result<Self, Error> {
        let (mut list, mut is_truncated, mut is_interrupted) = (Vec::new(), false, false);
        // Names may take as much as content does.
        let [mut room, mut room_for_names] = [ceilings.changes_bytes; 2];
        while let Some(listed) = entries.next()? {
            let Listed {
                path, kind, mode, size, target, has_content, change, is_unfinished, ..
            } = listed;
            let change = match (change, kind) {
                (None, _) | (_, wire::Kind::Other) => return Err(entries.malformed()),
                (Some(wire::Change::Added), _) => ChangeKind::Added,
                (Some(wire::Change::Modified), _) => ChangeKind::Modified,
                (Some(wire::Change::Deleted), _) => ChangeKind::Deleted,
            };
            let names = [&path].into_iter().chain(&target).map(|it| it.as_os_str().len() as u64);
            let left = room_for_names.checked_sub(names.sum());
            match (left, room.checked_sub(if has_content { size } else { 0 })) {
                (Some(names), Some(content)) if (list.len() as u64) < ceilings.changes => {
                    (room_for_names, room) = (names, content);
                }
                _ => break,
            }
            let mut content = has_content.then(Vec::new);
            let read = content.as_mut().map(|bytes| entries.read_to_end(bytes)).transpose();
            read.map_err(|error| entries.explain(error))?;
            if let Some(bytes) = &mut content {
                bytes.shrink_to_fit();
            }
            let kind = FileKind::of(kind);
            is_truncated |= kind == FileKind::File && change != ChangeKind::Deleted && !has_content;
            // A new file replaces nothing, and is usually a server's log.
            is_interrupted |= is_unfinished && change == ChangeKind::Modified;
            list.push(Change { path, change, kind, mode, size, content, target });
        }
        list.sort_unstable_by(|first, second| first.path.as_os_str().cmp(second.path.as_os_str()));
        let lacks_only_content = is_truncated && entries.is_whole();
        is_truncated |= !entries.is_whole();
        Ok(Self { list, is_truncated, is_interrupted, lacks_only_content })
    }
}
