//! An agent that lies, floods or stays silent, played by a thread.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use oncevm_protocol::{
    Change, Channel, Decoder, Ending, Entry, Exit, Kind, MAX_ERROR_BYTES, MAX_FRAME_TO_GUEST,
    NO_REPLY, Reply, Request, ResultFile, Source, Tag,
};

use super::*;
use crate::result::output::Capture;
use crate::{Ceilings, Changes, Error};

const SUCCESS: Reply = Reply::Exit(Exit::new(Ending::Code(0), 0));

/// A session without a thread, and the agent's end of its channel.
fn pair() -> (Arc<Session>, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (Session::new(Arc::new(ours), 0), theirs)
}

fn session(mut react: impl FnMut(Tag, Request) -> Vec<u8> + Send + 'static) -> Owner {
    let (session, mut theirs) = pair();
    thread::spawn(move || {
        let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
        while decoder.fill(&theirs).is_ok_and(|count| count > 0) {
            while let Some((tag, request)) = decoder.message().unwrap() {
                let _ = theirs.write_all(&react(tag, request));
            }
        }
    });
    session.start_thread(()).unwrap()
}

fn frames<'a>(tag: Tag, replies: impl IntoIterator<Item = Reply<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for reply in replies {
        encode(&(tag, reply), &mut bytes);
    }
    bytes
}

fn entry(path: &str, kind: Kind, size: u64) -> Vec<u8> {
    let (mode, change, mut bytes) = (Some(0o644), Some(Change::Added), Vec::new());
    let file = Entry::file(path.as_bytes(), size);
    encode(&Entry { kind, mode, has_content: size > 0, change, ..file }, &mut bytes);
    bytes
}

fn diff_of(bytes: Vec<u8>) -> Result<Changes, Error> {
    let session =
        session(move |tag, _| frames(tag, [Reply::Data(Channel::Bytes, &bytes), Reply::Done]));
    Changes::receive(&session, &Ceilings::default())
}

/// The agent reads the request, sends `first`, and then `repeated` for as long as it can.
fn run_against_flood(first: &[Reply], repeated: &[Reply], wall: Duration) -> (End, Inbox<'static>) {
    let (session, mut theirs) = pair();
    let tag = session.number() + 1;
    let [first, repeated] = [first, repeated].map(|replies| {
        let mut bytes = Vec::new();
        replies.iter().for_each(|reply| encode(&(tag, reply), &mut bytes));
        bytes
    });
    thread::spawn(move || {
        let _ = theirs.read_exact(&mut [0]).and_then(|()| theirs.write_all(&first));
        while !repeated.is_empty() && theirs.write_all(&repeated).is_ok() {}
        let _ = io::copy(&mut theirs, &mut io::sink());
    });
    let mut inbox =
        Inbox::new(|stream| Capture::new(stream, 10, true), Some((ResultFile::Value, 10)));
    let step = Step { wall, ..Step::default() };
    let end = ProgramRunner::new(&session, Scope::Job { wants_diff: false }).run(step, &mut inbox);
    session.end(DESTROYED);
    (end.unwrap(), inbox)
}

#[test]
fn silence_and_floods_end_at_the_time_limit_within_the_cap() {
    let output = |bytes| [Reply::Data(Channel::Stdout, bytes)];
    for (first, repeated) in [(&[][..], &[][..]), (&[SUCCESS], &[]), (&[], &output(&[1; 9999]))] {
        let (end, inbox) = run_against_flood(first, repeated, Duration::from_millis(100));
        assert!(matches!(end, End::Stopped(StopReason::WallTime(_))), "{end:?}");
        assert!(inbox.outputs.map(|output| output.finish().0.len()) <= [10, 0]);
    }
}

#[test]
fn files_are_capped_by_the_host() {
    for channel in [Channel::Result, Channel::Error] {
        let flood = [Reply::Data(channel, &[1; 700])];
        let (end, inbox) = run_against_flood(&[SUCCESS], &flood, Duration::MAX);
        assert!(matches!(end, End::TooLarge), "{end:?}");
        assert!(inbox.result.len() <= 10 && inbox.error_report.len() as u64 <= MAX_ERROR_BYTES);
    }
}

#[test]
fn a_reply_that_does_not_fit_the_program_is_a_crash() {
    for replies in
        [&[Reply::Done][..], &[SUCCESS, SUCCESS], &[Reply::EndOfDisplay], &[Reply::Connected]]
    {
        let (end, _) = run_against_flood(replies, &[], Duration::MAX);
        assert!(matches!(end, End::Broken(text) if text.contains("out of turn")), "{replies:?}");
    }
}

#[test]
fn a_guest_that_sends_beyond_its_credit_is_stopped() {
    for bytes in [&[][..], &[0; 9999]] {
        let session = session(move |tag, request| match request {
            Request::Read(_) => frames(tag, (0..3000).map(|_| Reply::Data(Channel::Bytes, bytes))),
            _ => frames(tag, [Reply::Done]),
        });
        let _unread = session.request(Request::Read(Source::Diff(0))).unwrap();
        let error = session.call(Request::Sync).unwrap_err().to_string();
        assert!(error.contains("more than it was asked for"), "{error}");
    }
}

#[test]
fn silence_ends_at_the_deadline_and_frees_every_caller() {
    let session = session(|_, _| Vec::new());
    let waiting = session.request(Request::Sync).unwrap();
    let _deadline = session.deadline(Duration::from_millis(20), "too late");
    for outcome in [waiting.answer(), session.call(Request::Sync)] {
        assert!(matches!(outcome, Err(Error::SandboxEnded { reason }) if reason == "too late"));
    }
}

#[test]
fn a_guest_that_does_not_read_delays_an_upload_only_until_the_deadline() {
    let (session, _theirs) = pair();
    let _deadline = session.deadline(Duration::from_millis(20), "too late");
    let outcome = session.writer().file("a".as_ref(), None, io::repeat(0));
    assert!(matches!(outcome, Err(Error::SandboxEnded { .. })));
}

#[test]
fn a_guest_that_never_answers_closed_requests_is_stopped() {
    let session = session(|tag, request| match request {
        Request::Sync => frames(tag, [Reply::Done]),
        _ => Vec::new(),
    });
    let close_one =
        |_| session.request(Request::Accept).map(drop).and(session.call(Request::Sync).map(drop));
    let error = (0..10_000).try_for_each(close_one).unwrap_err().to_string();
    assert!(error.contains("does not read or answer"), "{error}");
}

#[test]
fn a_reply_to_a_request_that_is_not_yet_written_ends_the_session() {
    let (session, mut theirs) = pair();
    let pending = session.request(Request::PutData(&vec![0; 8 << 20])).unwrap();
    theirs.write_all(&frames(pending.tag(), [Reply::Done])).unwrap();
    assert!(pending.answer().unwrap_err().to_string().contains("out of turn"));
}

#[test]
fn a_reply_that_nobody_asked_for_ends_the_session_with_a_printable_reason() {
    let replies: [fn(Tag, Request) -> Vec<u8>; 4] = [
        |tag, _| frames(tag + 1, [Reply::Done]),
        |tag, _| frames(tag, [Reply::Connected]),
        |_, _| frames(NO_REPLY, [Reply::Failed(0, "\x1b[2J\nforged")]),
        |_, _| vec![0xff; 4],
    ];
    for reply in replies {
        let error = session(reply).call(Request::Sync).unwrap_err().to_string();
        assert!(error.contains("the guest") && !error.contains(char::is_control), "{error}");
    }
}

#[test]
fn a_simple_job_is_one_write() {
    let (ours, theirs) = rustix::net::socketpair(
        rustix::net::AddressFamily::UNIX,
        // It keeps the boundaries of writes.
        rustix::net::SocketType::SEQPACKET,
        rustix::net::SocketFlags::CLOEXEC,
        None,
    )
    .unwrap();
    let (session, theirs) =
        (Session::new(Arc::new(UnixStream::from(ours)), 0), UnixStream::from(theirs));
    let agent = thread::spawn(move || {
        let (mut decoder, mut names) = (Decoder::new(MAX_FRAME_TO_GUEST), Vec::new());
        decoder.fill(&theirs).unwrap();
        while let Some((tag, request)) = decoder.message::<(Tag, Request)>().unwrap() {
            names.push(format!("{request:?}").split('(').next().unwrap().to_owned());
            if let Request::Run(_) = request {
                (&theirs).write_all(&frames(tag, [SUCCESS, Reply::Done])).unwrap();
            }
        }
        names
    });
    let mut runner = ProgramRunner::new(&session, Scope::Job { wants_diff: true });
    runner.put(|writer| writer.bytes("a".as_ref(), None, b"a"));
    runner.commit_if_large();
    let step =
        Step { stdin: b"input", diff_bytes: Some(0), wall: Duration::MAX, ..Step::default() };
    let end = runner.run(step, &mut Inbox::new(|stream| Capture::new(stream, 0, false), None));
    assert!(matches!(end, Ok(End::Exit(_))), "{end:?}");
    assert_eq!(agent.join().unwrap(), ["Put", "PutData", "Run", "Read", "Input", "EndInput"]);
}

#[test]
fn a_limit_in_a_sandbox_kills_only_the_program() {
    let killed = Reply::Exit(Exit::new(Ending::Signal(9), 0));
    let mut killed = Some(killed);
    let session = session(move |_, request| match request {
        Request::Signal(program, 9) => {
            frames(program, killed.take().into_iter().chain([Reply::Done]))
        }
        _ => Vec::new(),
    });
    let mut inbox = Inbox::new(|stream| Capture::new(stream, 0, false), None);
    let end = ProgramRunner::new(&session, Scope::Sandbox).run(Step::default(), &mut inbox);
    assert!(matches!(end, Ok(End::Stopped(_))) && session.check().is_ok());
}

#[test]
fn a_file_that_never_advances_is_an_error() {
    let session = session(|tag, _| frames(tag, [Reply::Data(Channel::Bytes, &[])]));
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
fn a_long_diff_is_cut_at_the_ceilings() {
    let ceilings = Ceilings { changes: 50, changes_bytes: 10_000, ..Ceilings::default() };
    for size in [0, 1000, u64::MAX] {
        let file = move |n| {
            [entry(&format!("/{n:09}"), Kind::File, size), vec![7; size.min(1000) as usize]]
        };
        let files = Vec::from_iter((0..100).map(|n| file(n).concat()));
        let session = session(move |tag, _| match tag {
            NO_REPLY => Vec::new(),
            _ => frames(tag, files.iter().map(|it| Reply::Data(Channel::Bytes, it))),
        });
        let Changes { list, is_truncated, .. } = Changes::receive(&session, &ceilings).unwrap();
        let bytes: usize = list.iter().flat_map(|it| it.content.as_ref().map(Vec::len)).sum();
        assert!(is_truncated && list.len() <= 50 && bytes <= 10_000);
    }
}

#[test]
fn saved_files_are_bounded_and_nothing_but_their_credit_passes_until_the_thaw() {
    let chunks = |tag, credit: u32| {
        let data = || Reply::Data(Channel::Bytes, &[7; 4096]);
        frames(tag, std::iter::repeat_with(data).take((credit / data().cost().unwrap()) as usize))
    };
    let (log, seen) = std::sync::mpsc::channel();
    let session = session(move |tag, request| match request {
        Request::SaveFiles => chunks(tag, Request::WINDOW),
        Request::Credit(tag, credit) => chunks(tag, credit),
        other => {
            log.send(format!("{other:?}")).unwrap();
            frames(tag, (tag != NO_REPLY).then_some(Reply::Done))
        }
    });
    let (mut file, limit) = (tempfile::tempfile().unwrap(), 4 * u64::from(Request::WINDOW));
    let error = session.frozen(Some((&mut file, limit)), || panic!("it was saved")).unwrap_err();
    assert!(error.to_string().contains("MiB to save") && file.metadata().unwrap().len() == limit);
    session.call(Request::Sync).unwrap();
    let names = seen.try_iter().map(|it| it.split(['(', ' ']).next().unwrap().to_owned());
    assert_eq!(Vec::from_iter(names), ["SetTime", "Thaw", "Close", "Sync"]);
}
