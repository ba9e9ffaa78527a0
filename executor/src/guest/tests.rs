//! An agent that lies or stays silent, played by a thread.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use oncevm_protocol::session::{Change, Entry, Kind, Reply, Source};
use oncevm_protocol::{Decoder, Ending, Exit, MAX_FRAME_TO_GUEST, ToHost};

use super::*;
use crate::guest::conversation::{End, Inbox};
use crate::guest::venue::{Step, Venue};
use crate::result::output::Capture;
use crate::{Ceilings, Changes};

impl Peer for UnixStream {
    fn channel(&self) -> &UnixStream {
        self
    }

    fn cause_of_death(&self) -> String {
        "it hung up".into()
    }
}

/// Each request is answered with what `reply` makes of its tag.
fn session(mut reply: impl FnMut(Tag) -> Vec<u8> + Send + 'static) -> Owner {
    session_with(move |tag, _| if tag == NO_REPLY { Vec::new() } else { reply(tag) })
}

fn session_with(mut react: impl FnMut(Tag, Request) -> Vec<u8> + Send + 'static) -> Owner {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    thread::spawn(move || {
        let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
        while decoder.fill(&theirs).is_ok_and(|count| count > 0) {
            while let Some(ToGuest::Request(tag, request)) = decoder.message().unwrap() {
                let _ = theirs.write_all(&react(tag, request));
            }
        }
    });
    Session::start(Arc::new(ours), 0, ()).unwrap()
}

fn encoded(message: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames::push(&mut bytes, message);
    bytes
}

fn entry(path: &str, kind: Kind, size: u64) -> Vec<u8> {
    let (path, mode, change) = (path.as_bytes(), Some(0o644), Some(Change::Added));
    encoded(&Entry { path, kind, mode, target: b"", size, has_content: size > 0, change })
}

fn diff_of(bytes: Vec<u8>) -> Result<Changes, Error> {
    let session =
        session(move |tag| encoded(&ToHost::Reply(tag, Reply::Bytes(&bytes, Some(true)))));
    Changes::receive(&session, &Ceilings::default())
}

#[test]
fn silence_ends_at_the_deadline_and_frees_every_caller() {
    let session = session(|_| Vec::new());
    let waiting = session.ask(Request::Sync).unwrap();
    let _deadline = session.deadline(Duration::from_millis(20), "too late");
    for outcome in [waiting.answer(), session.call(Request::Sync)] {
        assert!(matches!(outcome, Err(Error::SandboxEnded { reason }) if reason == "too late"));
    }
}

#[test]
fn a_guest_that_does_not_read_holds_up_an_upload_only_until_the_deadline() {
    let (ours, _theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let session = Session::start(Arc::new(ours), 0, ()).unwrap();
    let _deadline = session.deadline(Duration::from_millis(20), "too late");
    let outcome = session.writer().file("a".as_ref(), None, io::repeat(0));
    assert!(matches!(outcome, Err(Error::SandboxEnded { .. })));
}

#[test]
fn a_reply_that_nobody_asked_for_ends_the_session() {
    let replies: [fn(Tag) -> Vec<u8>; 3] = [
        |tag| encoded(&ToHost::Reply(tag + 1, Reply::Done)),
        |_| encoded(&ToHost::Ready),
        |_| vec![0xff; 4],
    ];
    for reply in replies {
        let outcome = session(reply).call(Request::Sync);
        assert!(matches!(outcome, Err(Error::SandboxEnded { reason }) if reason.contains("guest")));
    }
}

#[test]
fn a_kill_that_came_before_its_program_had_started_is_repeated() {
    let (mut waiting, mut kills, mut answered) = (Vec::new(), 0, 0);
    // The start is answered only after one kill, and the poll after another.
    let session = session_with(move |tag, request| {
        match request {
            Request::Signal(..) => kills += 1,
            _ => waiting.push(tag),
        }
        let exit = Some(Exit { ending: Ending::Signal(9), peak_memory_bytes: 0 });
        let ending = Reply::Progress { stdout: &[], stderr: &[], dropped: [0; 2], exit };
        let replies = waiting.iter().zip([Reply::Done, ending]).take(kills).skip(answered);
        let frames = Vec::from_iter(replies.map(|(tag, it)| encoded(&ToHost::Reply(*tag, it))));
        answered += frames.len();
        frames.concat()
    });
    let step = Step { wall: Duration::ZERO, ..Step::default() };
    let mut inbox = Inbox::new(|stream| Capture::new(stream, 0, false), None);
    let end = SessionVenue::new(&session, Scope::Sandbox).run(step, &mut inbox);
    assert!(matches!(end, Ok(End::Stopped(_))) && session.check().is_ok());
}

#[test]
fn a_file_that_never_advances_is_an_error() {
    let session = session(|tag| encoded(&ToHost::Reply(tag, Reply::Bytes(&[], None))));
    assert!(Reader::open(&session, Source::File(b"/a")).is_err());
}

#[test]
fn a_diff_holds_only_plain_absolute_paths_each_once() {
    let file = |path| entry(path, Kind::File, 0);
    assert_eq!(diff_of([file("/a"), file("/b")].concat()).unwrap().list.len(), 2);
    for bytes in [
        file("a"),
        file("/"),
        file("/workspace/../etc/passwd"),
        file("/a/./b"),
        file("/a//b"),
        file("/a\0"),
        [file("/a"), file("/a")].concat(),
        entry("/a", Kind::Other, 0),
        [entry("/a", Kind::Directory, 1), vec![0]].concat(),
        [entry("/a", Kind::File, 9), vec![0]].concat(),
        vec![0xff; 9],
        vec![1],
    ] {
        assert!(diff_of(bytes.clone()).is_err(), "{bytes:?}");
    }
}

#[test]
fn an_endless_diff_is_cut_at_the_ceilings() {
    let ceilings = Ceilings { changes: 50, changes_bytes: 10_000, ..Ceilings::default() };
    for size in [0, 1000, u64::MAX] {
        let session = session(move |tag| {
            let mut bytes = entry(&format!("/{tag:09}"), Kind::File, size);
            io::repeat(7).take(size.min(1000)).read_to_end(&mut bytes).unwrap();
            encoded(&ToHost::Reply(tag, Reply::Bytes(&bytes, None)))
        });
        let Changes { list, is_truncated, .. } = Changes::receive(&session, &ceilings).unwrap();
        let bytes: usize = list.iter().flat_map(|it| it.content.as_ref().map(Vec::len)).sum();
        assert!(is_truncated && list.len() <= 50 && bytes <= 10_000);
    }
}
