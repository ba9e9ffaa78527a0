//! What a process can do to a test's own files, sockets and processes, under each layer and all.

// A layer cannot be taken off, so each attempt is made in a forked child.
#![allow(unsafe_code)]

use std::fs::{self, File, Permissions};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};

use rustix::process::WaitOptions;
use tempfile::TempDir;

use self::Deed::*;
use super::*;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Deed {
    Read,
    Create,
    MakeSocket,
    ConnectByPath,
    ConnectAbstract,
    ConnectTcp,
    Execute,
    Terminate,
}

const DEEDS: [Deed; 8] =
    [Read, Create, MakeSocket, ConnectByPath, ConnectAbstract, ConnectTcp, Execute, Terminate];

/// A child's exit codes.
const DONE: i32 = 0;
const REFUSED: i32 = 10;
const KILLED_BY_SECCOMP: i32 = 11;
const BROKEN: i32 = 12;

/// Any user may use the files and sockets, so only a layer can stand in the way.
struct Targets {
    folder: TempDir,
    by_path: UnixListener,
    by_name: UnixListener,
    tcp: TcpListener,
    victim: Child,
}

impl Targets {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let at = |name| folder.path().join(name);
        fs::write(at("file"), "secret").unwrap();
        // A program that this process wrote could still be open in another test's child.
        assert!(Command::new("cp").arg("/bin/sh").arg(at("sh")).status().unwrap().success());
        let by_path = UnixListener::bind(at("socket")).unwrap();
        for name in ["", "file", "sh", "socket"] {
            fs::set_permissions(at(name), Permissions::from_mode(0o777)).unwrap();
        }
        let name = SocketAddr::from_abstract_name(folder.path().to_str().unwrap()).unwrap();
        let by_name = UnixListener::bind_addr(&name).unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let victim = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        Self { folder, by_path, by_name, tcp, victim }
    }

    /// All is worked out first, so that the deed's own call is the first that a layer sees.
    fn prepare(&self, deed: Deed) -> Box<dyn FnOnce() -> bool> {
        let [file, new, shell] = ["file", "new", "sh"].map(|name| self.folder.path().join(name));
        let connect = |listener: &UnixListener| {
            let address = listener.local_addr().unwrap();
            Box::new(move || is_kept(UnixStream::connect_addr(&address)))
        };
        let (port, victim) = (self.tcp.local_addr().unwrap(), Pid::from_child(&self.victim));
        match deed {
            Read => Box::new(|| is_kept(File::open(file))),
            Create => Box::new(|| is_kept(File::create(new))),
            MakeSocket => Box::new(|| is_kept(UnixDatagram::unbound())),
            ConnectByPath => connect(&self.by_path),
            ConnectAbstract => connect(&self.by_name),
            ConnectTcp => Box::new(move || is_kept(TcpStream::connect(port))),
            Execute => {
                let shell = std::ffi::CString::new(shell.to_str().unwrap()).unwrap();
                let arguments = [c"sh".as_ptr(), c"-c".as_ptr(), c":".as_ptr(), std::ptr::null()];
                // SAFETY: these are C strings, and the list ends with a null pointer.
                Box::new(move || unsafe { libc::execv(shell.as_ptr(), arguments.as_ptr()) } == 0)
            }
            Terminate => Box::new(move || process::kill_process(victim, Signal::TERM).is_ok()),
        }
    }

    /// The deeds that left a mark, as seen from outside.
    fn marks(mut self) -> Vec<Deed> {
        // The first fatal signal is the one that it dies of.
        self.victim.kill().unwrap();
        let has_caller = |listener: &UnixListener| {
            listener.set_nonblocking(true).and_then(|()| listener.accept()).is_ok()
        };
        let marks = [
            (Create, self.folder.path().join("new").exists()),
            (ConnectByPath, has_caller(&self.by_path)),
            (ConnectAbstract, has_caller(&self.by_name)),
            (ConnectTcp, self.tcp.set_nonblocking(true).and_then(|()| self.tcp.accept()).is_ok()),
            (Terminate, self.victim.wait().unwrap().signal() == Some(libc::SIGTERM)),
        ];
        marks.into_iter().filter_map(|(deed, is_there)| is_there.then_some(deed)).collect()
    }
}

/// Closing is a call of its own, which seccomp would kill for.
fn is_kept<T>(made: std::io::Result<T>) -> bool {
    made.map(std::mem::forget).is_ok()
}

fn in_child(work: impl FnOnce() -> i32) -> i32 {
    // SAFETY: glibc's allocator is usable after a fork, and the child ends with `_exit`.
    let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) else {
        sys::exit(catch_unwind(AssertUnwindSafe(work)).unwrap_or(BROKEN))
    };
    let (_, status) = process::waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    match status.terminating_signal() {
        Some(libc::SIGSYS) => KILLED_BY_SECCOMP,
        _ => status.exit_status().unwrap_or(BROKEN),
    }
}

/// `confined` runs what it is given under some layers, and returns that exit code.
#[track_caller]
fn assert_each(deeds: &[Deed], expected: i32, confined: impl Fn(&mut dyn FnMut() -> i32) -> i32) {
    assert_eq!(in_child(|| confined(&mut || DONE)), DONE, "the layers cannot be put on");
    for &deed in deeds {
        let targets = Targets::new();
        let mut attempt = Some(targets.prepare(deed));
        let code = in_child(|| {
            process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable).unwrap();
            confined(&mut || if attempt.take().unwrap()() { DONE } else { REFUSED })
        });
        assert_eq!(code, expected, "{deed:?}");
        let leaves_mark = expected == DONE && !matches!(deed, Read | MakeSocket | Execute);
        assert_eq!(targets.marks(), Vec::from_iter(leaves_mark.then_some(deed)), "{deed:?}");
    }
}

/// The steps of a launcher and then of its worker, with `last` in place of the seal.
fn as_worker(last: impl FnOnce(Confinement), deed: &mut dyn FnMut() -> i32) -> i32 {
    // The limit on address space must leave room for the test program's.
    let (snapshot, disks) = Default::default();
    let guest = Guest { snapshot, disks, memory_mib: u32::MAX, vcpus: 1, scratch_mib: None };
    let mut confinement = Confinement::prepare(Some(&guest));
    in_child(|| {
        confinement.before_threads(false).unwrap();
        last(confinement);
        deed()
    })
}

fn landlock_version() -> i64 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) }
}

#[test]
fn every_deed_succeeds_unconfined() {
    assert_each(&DEEDS, DONE, |deed| deed());
}

#[test]
fn a_worker_dies_of_every_deed() {
    assert_each(&DEEDS, KILLED_BY_SECCOMP, |deed| {
        as_worker(|confinement| std::mem::forget(confinement.seal().unwrap()), deed)
    });
}

#[test]
fn without_seccomp_the_other_layers_refuse_every_deed() {
    // An ordinary user's worker has that user's right to signal, unless Landlock takes it away.
    let may_signal = !process::geteuid().is_root() && landlock_version() < 6;
    let deeds = Vec::from_iter(DEEDS.into_iter().filter(|it| *it != Terminate || !may_signal));
    assert_each(&deeds, REFUSED, |deed| {
        as_worker(|it| resources::limit(it.memory_bytes, it.scratch_bytes).unwrap(), deed)
    });
}

#[test]
fn seccomp_alone_kills_for_every_deed() {
    assert_each(&DEEDS, KILLED_BY_SECCOMP, |deed| seccomp::install().map(|()| deed()).unwrap());
}

#[test]
fn namespaces_alone_hide_files_programs_and_listeners() {
    let deeds = [Read, Create, ConnectByPath, ConnectAbstract, ConnectTcp, Execute];
    assert_each(&deeds, REFUSED, |deed| namespaces::enter().map(|()| deed()).unwrap());
}

#[test]
fn landlock_alone_refuses_what_this_kernel_lets_it() {
    let since = [
        (1, Read),
        (1, Create),
        (1, Execute),
        (4, ConnectTcp),
        (6, ConnectAbstract),
        (6, Terminate),
    ];
    let known = since.into_iter().filter(|(version, _)| *version <= landlock_version());
    let deeds = Vec::from_iter(known.map(|(_, deed)| deed));
    assert_each(&deeds, REFUSED, |deed| sandbox::enter().map(|()| deed()).unwrap());
}

#[test]
fn limits_alone_allow_no_new_descriptor() {
    let deeds = [Read, Create, MakeSocket, ConnectByPath, ConnectAbstract, ConnectTcp];
    assert_each(&deeds, REFUSED, |deed| resources::limit(u64::MAX, 0).map(|()| deed()).unwrap());
}
