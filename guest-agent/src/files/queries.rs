//! Serves the host's questions, and keeps the watchers that some of them are about.

use std::io::{self, ErrorKind};
use std::mem;
use std::rc::Rc;

use oncevm_protocol::query::Query;
use oncevm_protocol::{Reply, Tag};

use super::answers::{self, frames};
use super::reader::Reader;
use super::watcher::Watcher;
use super::{Files, access, as_path};
use crate::accounts::Account;
use crate::events;
use crate::link::{Link, Stream};

impl Files {
    pub(crate) fn ask(
        &mut self,
        stream: Stream,
        query: &Query,
        account: Option<Rc<Account>>,
    ) -> io::Result<()> {
        access::as_account(account.as_ref())?;
        let answer = match *query {
            Query::Details(path, depth) => answers::details(as_path(path), depth)?,
            Query::Home => frames([account.clone().unwrap_or_else(access::user).home.clone()]),
            Query::Usage => frames([answers::usage()?]),
            Query::Events { watcher, waits } => {
                let watcher = self.watchers.get_mut(&watcher).ok_or_else(no_such_watcher)?;
                watcher.collect(true);
                if waits && !watcher.has_news() {
                    watcher.waiting.push(stream);
                    return Ok(());
                }
                frames(watcher.take()?)
            }
        };
        self.readers.push((stream, Reader::of_answer(answer, account)));
        Ok(())
    }

    pub(crate) fn watch(
        &mut self,
        id: Tag,
        (path, is_recursive): (&[u8], bool),
        account: Option<Rc<Account>>,
    ) -> io::Result<()> {
        self.watchers.insert(id, Watcher::new(as_path(path), is_recursive, account)?);
        Ok(())
    }

    pub(crate) fn unwatch(&mut self, id: Tag, link: &mut Link) -> io::Result<()> {
        for stream in self.watchers.remove(&id).ok_or_else(no_such_watcher)?.waiting {
            link.fail(stream.tag, &no_such_watcher());
        }
        Ok(())
    }

    pub(crate) fn stop_waiting(&mut self, id: Tag, link: &mut Link) {
        let mut watchers = self.watchers.values_mut();
        if watchers.any(|it| it.waiting.extract_if(.., |stream| stream.tag == id).count() > 0) {
            link.reply(id, Reply::Done);
        }
    }

    pub(super) fn advance_watchers(&mut self, link: &mut Link) {
        for watcher in self.watchers.values_mut() {
            watcher.collect(false);
            if !watcher.has_news() {
                continue;
            }
            for stream in mem::take(&mut watcher.waiting) {
                match watcher.take().map(frames) {
                    Ok(answer) => self.readers.push((stream, Reader::of_answer(answer, None))),
                    Err(error) => link.fail(stream.tag, &error),
                }
                events::run_again();
            }
        }
    }
}

fn no_such_watcher() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "there is no such watcher")
}
