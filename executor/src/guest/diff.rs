//! Reads a guest's file changes, within the ceilings.

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use oncevm_protocol::{self as wire, MAX_CHUNK, Request, Source};

use super::reading::{Entries, Listed, Reader};
use super::session::{Pending, Session};
use crate::{Ceilings, Change, ChangeKind, Changes, Error, FileKind};

impl Session {
    /// Returns when all of the user's processes are gone.
    pub(crate) fn kill_all(self: &Arc<Self>) -> Result<(), Error> {
        unfinished_paths(self.ask(Request::KillAll)?).map(drop)
    }
}

fn unfinished_paths(killing: Pending) -> Result<Vec<u8>, Error> {
    let (session, mut paths) = (killing.session.clone(), Vec::new());
    let read = Reader::new(killing).take(MAX_CHUNK as u64).read_to_end(&mut paths);
    read.map(|_| paths).map_err(|error| error.downcast().unwrap_or_else(|_| session.out_of_turn()))
}

impl Changes {
    /// Kills every process first, so that none changes a file while it is read.
    pub(crate) fn receive_final(
        session: &Arc<Session>,
        ceilings: &Ceilings,
    ) -> Result<Self, Error> {
        let killing = session.ask_later(Request::KillAll)?;
        let mut changes = Self::receive(session, ceilings)?;
        let unfinished = unfinished_paths(killing)?;
        let unfinished: HashSet<_> = unfinished.split(|byte| *byte == 0).collect();
        // A new file replaces nothing, and is usually a server's log.
        changes.is_interrupted = changes.list.iter().any(|it| {
            it.change == ChangeKind::Modified && unfinished.contains(it.path.as_os_str().as_bytes())
        });
        Ok(changes)
    }

    pub(crate) fn receive(session: &Arc<Session>, ceilings: &Ceilings) -> Result<Self, Error> {
        let mut entries = Entries::open(session, Source::Diff(ceilings.changes_bytes))?;
        let (mut list, mut is_truncated) = (Vec::new(), false);
        // Names may take as much as content does.
        let [mut room, mut room_for_names] = [ceilings.changes_bytes; 2];
        while let Some(listed) = entries.next()? {
            let Listed { path, kind, mode, size, target, has_content, change } = listed;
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
            list.push(Change { path, change, kind, mode, size, content, target });
        }
        list.sort_unstable_by(|first, second| first.path.as_os_str().cmp(second.path.as_os_str()));
        let lacks_only_content = is_truncated && entries.is_whole();
        is_truncated |= !entries.is_whole();
        Ok(Self { list, is_truncated, is_interrupted: false, lacks_only_content })
    }
}
