// The calls under test have to be made raw.
#![allow(unsafe_code)]

use libc::c_long;

use super::*;

/// Whether a child lives through this call under the filter. No argument is a valid descriptor,
/// address or other process, so an allowed call does nothing.
fn survives(number: c_long, arguments: impl Fn(c_long) -> [c_long; 3]) -> bool {
    // SAFETY: glibc's allocator is usable after a fork, and the child ends with `_exit`.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let [first, second, third] = arguments(libc::getpid().into());
            if install().is_err() {
                libc::_exit(1);
            }
            libc::syscall(number, first, second, third, 0, 0, 0);
            libc::_exit(0);
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
        assert!(status == 0 || libc::WTERMSIG(status) == libc::SIGSYS, "status {status}");
        status == 0
    }
}

#[test]
fn files_sockets_processes_and_mappings_are_forbidden() {
    for number in [
        libc::SYS_openat,
        libc::SYS_write,
        libc::SYS_close,
        libc::SYS_socket,
        libc::SYS_connect,
        libc::SYS_sendmsg,
        libc::SYS_execve,
        libc::SYS_clone3,
        libc::SYS_mmap,
        libc::SYS_mprotect,
        libc::SYS_prctl,
        libc::SYS_io_uring_setup,
        // The same call in the x32 convention.
        libc::SYS_getpid | 0x4000_0000,
    ] {
        assert!(!survives(number, |_| [-1; 3]), "call {number} is allowed");
    }
    assert!(survives(libc::SYS_pread64, |_| [-1; 3]));
}

#[test]
fn arguments_are_filtered() {
    const KVM_CREATE_VCPU: c_long = 0xae41;
    assert!(survives(libc::SYS_ioctl, |_| [-1, 0xae80, 0]));
    assert!(!survives(libc::SYS_ioctl, |_| [-1, KVM_CREATE_VCPU, 0]));
    assert!(!survives(libc::SYS_ioctl, |_| [-1, libc::TIOCSTI as c_long, 0]));
    assert!(!survives(libc::SYS_futex, |_| [0, libc::FUTEX_LOCK_PI.into(), 0]));
    assert!(!survives(libc::SYS_madvise, |_| [1, 0, libc::MADV_REMOVE.into()]));
    assert!(survives(libc::SYS_tgkill, |own| [own, -1, libc::SIGURG.into()]));
    assert!(!survives(libc::SYS_tgkill, |own| [own, -1, libc::SIGKILL.into()]));
    assert!(!survives(libc::SYS_tgkill, |_| [-1, -1, libc::SIGURG.into()]));
}

#[test]
fn of_all_numbers_only_the_listed_ones_are_allowed() {
    let is_exit = |number| [libc::SYS_exit, libc::SYS_exit_group].contains(&number);
    // Linux exempts `uretprobe` and `uprobe` from every filter.
    for number in (0..500).filter(|it| !is_exit(*it) && ![335, 336].contains(it)) {
        let is_listed = ALLOWED.iter().any(|it| it.1 == number && matches!(it.2, Arguments::Any));
        assert_eq!(survives(number, |_| [-1; 3]), is_listed, "call {number}");
    }
}
