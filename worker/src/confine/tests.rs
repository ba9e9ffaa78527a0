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

use self::Action::*;
use super::*;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Read,
    Create,
    MakeSocket,
    ConnectByPath,
    ConnectAbstract,
    ConnectTcp,
    Execute,
    Terminate,
}

const ACTIONS: [Action; 8] =
    [Read, Create, MakeSocket, ConnectByPath, ConnectAbstract, ConnectTcp, Execute, Terminate];

/// A child's exit codes.
const DONE: i32 = 0;
const REFUSED: i32 = 10;
const KILLED_BY_SECCOMP: i32 = 11;
const BROKEN: i32 = 12;

/// Any user may use the files and sockets, so only a layer can stand in the way.
struct Targets {
    dir: TempDir,
    by_path: UnixListener,
    by_name: UnixListener,
    tcp: TcpListener,
    target_process: Child,
}

impl Targets {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let at = |name| dir.path().join(name);
        fs::write(at("file"), "secret").unwrap();
        // A program that this process wrote could still be open in another test's child.
        assert!(Command::new("cp").arg("/bin/sh").arg(at("sh")).status().unwrap().success());
        let by_path = UnixListener::bind(at("socket")).unwrap();
        for name in ["", "file", "sh", "socket"] {
            fs::set_permissions(at(name), Permissions::from_mode(0o777)).unwrap();
        }
        let name = SocketAddr::from_abstract_name(dir.path().to_str().unwrap()).unwrap();
        let by_name = UnixListener::bind_addr(&name).unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let target_process = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        Self { dir, by_path, by_name, tcp, target_process }
    }

    /// Prepares the arguments up front, so that the action's system call is the first that a layer
    /// sees.
    fn prepare(&self, action: Action) -> Box<dyn FnOnce() -> bool> {
        let [file, new, shell] = ["file", "new", "sh"].map(|name| self.dir.path().join(name));
        let connect = |listener: &UnixListener| {
            let address = listener.local_addr().unwrap();
            Box::new(move || leak_if_ok(UnixStream::connect_addr(&address)))
        };
        let (port, target_process) =
            (self.tcp.local_addr().unwrap(), Pid::from_child(&self.target_process));
        match action {
            Read => Box::new(|| leak_if_ok(File::open(file))),
            Create => Box::new(|| leak_if_ok(File::create(new))),
            MakeSocket => Box::new(|| leak_if_ok(UnixDatagram::unbound())),
            ConnectByPath => connect(&self.by_path),
            ConnectAbstract => connect(&self.by_name),
            ConnectTcp => Box::new(move || leak_if_ok(TcpStream::connect(port))),
            Execute => {
                let shell = std::ffi::CString::new(shell.to_str().unwrap()).unwrap();
                let arguments = [c"sh".as_ptr(), c"-c".as_ptr(), c":".as_ptr(), std::ptr::null()];
                // SAFETY: these are C strings, and the list ends with a null pointer.
                Box::new(move || unsafe { libc::execv(shell.as_ptr(), arguments.as_ptr()) } == 0)
            }
            Terminate => {
                Box::new(move || process::kill_process(target_process, Signal::TERM).is_ok())
            }
        }
    }

    /// The actions whose effects are visible from outside.
    fn effects(mut self) -> Vec<Action> {
        // If SIGTERM was delivered earlier, that is the signal that the exit status shows.
        self.target_process.kill().unwrap();
        let has_caller = |listener: &UnixListener| {
            listener.set_nonblocking(true).and_then(|()| listener.accept()).is_ok()
        };
        let effects = [
            (Create, self.dir.path().join("new").exists()),
            (ConnectByPath, has_caller(&self.by_path)),
            (ConnectAbstract, has_caller(&self.by_name)),
            (ConnectTcp, self.tcp.set_nonblocking(true).and_then(|()| self.tcp.accept()).is_ok()),
            (Terminate, self.target_process.wait().unwrap().signal() == Some(libc::SIGTERM)),
        ];
        effects.into_iter().filter_map(|(action, is_there)| is_there.then_some(action)).collect()
    }
}

/// Leaks the result, because seccomp would kill the process for calling `close`.
fn leak_if_ok<T>(made: std::io::Result<T>) -> bool {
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
fn assert_each(
    actions: &[Action],
    expected: i32,
    confined: impl Fn(&mut dyn FnMut() -> i32) -> i32,
) {
    assert_eq!(in_child(|| confined(&mut || DONE)), DONE, "the layers cannot be put on");
    for &action in actions {
        let targets = Targets::new();
        let mut attempt = Some(targets.prepare(action));
        let code = in_child(|| {
            process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable).unwrap();
            confined(&mut || if attempt.take().unwrap()() { DONE } else { REFUSED })
        });
        assert_eq!(code, expected, "{action:?}");
        let has_effect = expected == DONE && !matches!(action, Read | MakeSocket | Execute);
        assert_eq!(targets.effects(), Vec::from_iter(has_effect.then_some(action)), "{action:?}");
    }
}

/// The steps of a launcher and then of its worker, with `last` in place of the final layers.
fn as_worker(last: impl FnOnce(Confinement), action: &mut dyn FnMut() -> i32) -> i32 {
    // The limit on address space must leave room for the test program's.
    let (snapshot, disks) = Default::default();
    let guest = Guest { snapshot, disks, memory_mib: u32::MAX, vcpus: 1, scratch_mib: None };
    let mut confinement = Confinement::prepare(Some(&guest));
    in_child(|| {
        confinement.before_threads(false).unwrap();
        last(confinement);
        action()
    })
}

fn landlock_version() -> i64 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) }
}

#[test]
fn every_action_succeeds_unconfined() {
    assert_each(&ACTIONS, DONE, |action| action());
}

#[test]
fn a_worker_is_killed_for_every_action() {
    assert_each(&ACTIONS, KILLED_BY_SECCOMP, |action| {
        as_worker(|confinement| std::mem::forget(confinement.finish().unwrap()), action)
    });
}

#[test]
fn without_seccomp_the_other_layers_refuse_every_action() {
    // An ordinary user's worker has that user's right to signal, unless Landlock takes it away.
    let may_signal = !process::geteuid().is_root() && landlock_version() < 6;
    let actions = Vec::from_iter(ACTIONS.into_iter().filter(|it| *it != Terminate || !may_signal));
    assert_each(&actions, REFUSED, |action| {
        as_worker(|it| resources::limit(it.memory_bytes, it.scratch_bytes).unwrap(), action)
    });
}

#[test]
fn seccomp_alone_kills_for_every_action() {
    assert_each(&ACTIONS, KILLED_BY_SECCOMP, |action| {
        seccomp::install().map(|()| action()).unwrap()
    });
}

#[test]
fn namespaces_alone_hide_files_programs_and_listeners() {
    let actions = [Read, Create, ConnectByPath, ConnectAbstract, ConnectTcp, Execute];
    assert_each(&actions, REFUSED, |action| namespaces::enter().map(|()| action()).unwrap());
}

#[test]
fn landlock_alone_refuses_what_this_kernel_supports() {
    let since = [
        (1, Read),
        (1, Create),
        (1, Execute),
        (4, ConnectTcp),
        (6, ConnectAbstract),
        (6, Terminate),
    ];
    let known = since.into_iter().filter(|(version, _)| *version <= landlock_version());
    let actions = Vec::from_iter(known.map(|(_, action)| action));
    assert_each(&actions, REFUSED, |action| landlock::enter().map(|()| action()).unwrap());
}

#[test]
fn limits_alone_allow_no_new_descriptor() {
    let actions = [Read, Create, MakeSocket, ConnectByPath, ConnectAbstract, ConnectTcp];
    assert_each(&actions, REFUSED, |action| {
        resources::limit(u64::MAX, 0).map(|()| action()).unwrap()
    });
}
