//! The system calls that a worker may make once its guest runs. Any other kills the process.

use kvm_bindings::{
    KVMIO, kvm_clock_data, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msi, kvm_msrs,
    kvm_pre_fault_memory, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

use crate::error::{Context, Error};

const fn kvm<T>(direction: u32, number: u32) -> u64 {
    ioctl_expr(direction, KVMIO, number, size_of::<T>() as u32)
}

/// An argument's name and number.
type Value = (&'static str, u64);

const REQUESTS: &[Value] = &[
    ("KVM_RUN", kvm::<()>(_IOC_NONE, 0x80)),
    ("KVM_SIGNAL_MSI", kvm::<kvm_msi>(_IOC_WRITE, 0xa5)),
    ("KVM_PRE_FAULT_MEMORY", kvm::<kvm_pre_fault_memory>(_IOC_READ | _IOC_WRITE, 0xd5)),
    ("KVM_SET_CLOCK", kvm::<kvm_clock_data>(_IOC_WRITE, 0x7b)),
    ("KVM_GET_CLOCK", kvm::<kvm_clock_data>(_IOC_READ, 0x7c)),
    ("KVM_GET_MP_STATE", kvm::<kvm_mp_state>(_IOC_READ, 0x98)),
    // These only read the rest of the VM's state, for a snapshot.
    ("KVM_GET_REGS", kvm::<kvm_regs>(_IOC_READ, 0x81)),
    ("KVM_GET_SREGS", kvm::<kvm_sregs>(_IOC_READ, 0x83)),
    ("KVM_GET_MSRS", kvm::<kvm_msrs>(_IOC_READ | _IOC_WRITE, 0x88)),
    ("KVM_GET_LAPIC", kvm::<kvm_lapic_state>(_IOC_READ, 0x8e)),
    ("KVM_GET_VCPU_EVENTS", kvm::<kvm_vcpu_events>(_IOC_READ, 0x9f)),
    ("KVM_GET_DEBUGREGS", kvm::<kvm_debugregs>(_IOC_READ, 0xa1)),
    ("KVM_GET_XSAVE", kvm::<kvm_xsave>(_IOC_READ, 0xa4)),
    ("KVM_GET_XCRS", kvm::<kvm_xcrs>(_IOC_READ, 0xa6)),
    ("KVM_GET_XSAVE2", kvm::<kvm_xsave>(_IOC_READ, 0xcf)),
    // Which pages the guest has written, on the worker's own page map.
    ("PAGEMAP_SCAN", ioctl_expr(_IOC_READ | _IOC_WRITE, b'f' as u32, 16, 96)),
];

const fn private(operation: i32) -> u64 {
    (operation | libc::FUTEX_PRIVATE_FLAG) as u64
}

/// Waiting and waking, but none of the priority-inheritance or requeue operations.
const FUTEX_OPERATIONS: &[Value] = &[
    ("FUTEX_WAIT_PRIVATE", private(libc::FUTEX_WAIT)),
    ("FUTEX_WAKE_PRIVATE", private(libc::FUTEX_WAKE)),
    ("FUTEX_WAIT_BITSET_PRIVATE", private(libc::FUTEX_WAIT_BITSET)),
];

/// For the stack of a thread that ends, and for a waiting guest's pages.
const ADVICE: &[Value] = &[
    ("MADV_DONTNEED", libc::MADV_DONTNEED as u64),
    ("MADV_POPULATE_WRITE", libc::MADV_POPULATE_WRITE as u64),
];

enum Arguments {
    Any,
    /// The argument at this position is one of these.
    OneOf(u8, &'static [Value]),
    /// The signal that ends `KVM_RUN`, to a thread of this process.
    OwnKick,
}

const ALLOWED: &[(&str, libc::c_long, Arguments)] = &[
    ("ioctl", libc::SYS_ioctl, Arguments::OneOf(1, REQUESTS)),
    // The channel, the control socket and the disks.
    ("recvfrom", libc::SYS_recvfrom, Arguments::Any),
    ("sendto", libc::SYS_sendto, Arguments::Any),
    ("shutdown", libc::SYS_shutdown, Arguments::Any),
    ("pread64", libc::SYS_pread64, Arguments::Any),
    ("pwrite64", libc::SYS_pwrite64, Arguments::Any),
    // Locks and their timeouts.
    ("futex", libc::SYS_futex, Arguments::OneOf(1, FUTEX_OPERATIONS)),
    ("clock_gettime", libc::SYS_clock_gettime, Arguments::Any),
    ("restart_syscall", libc::SYS_restart_syscall, Arguments::Any),
    // Getting a vCPU out of the guest.
    ("getpid", libc::SYS_getpid, Arguments::Any),
    ("rt_sigprocmask", libc::SYS_rt_sigprocmask, Arguments::Any),
    ("tgkill", libc::SYS_tgkill, Arguments::OwnKick),
    ("rt_sigtimedwait", libc::SYS_rt_sigtimedwait, Arguments::Any),
    // Memory, and the end of a thread and of the process.
    ("brk", libc::SYS_brk, Arguments::Any),
    ("madvise", libc::SYS_madvise, Arguments::OneOf(2, ADVICE)),
    ("exit", libc::SYS_exit, Arguments::Any),
    ("exit_group", libc::SYS_exit_group, Arguments::Any),
];

const _: () = assert!(ALLOWED.len() <= 20);

/// Each allowed call's name, and the restrictions on its arguments.
pub fn system_calls() -> impl Iterator<Item = (&'static str, String)> {
    ALLOWED.iter().map(|(name, _, arguments)| (*name, arguments.describe()))
}

/// Applies the filter to every thread of the process.
pub(super) fn install() -> Result<(), Error> {
    let filter = compile().context("compile the seccomp filter")?;
    seccompiler::apply_filter_all_threads(&filter).context("apply the seccomp filter")
}

fn compile() -> Result<BpfProgram, BackendError> {
    let rules = ALLOWED.iter().map(|(_, number, arguments)| Ok((*number, arguments.rules()?)));
    let rules = rules.collect::<Result<_, BackendError>>()?;
    let (otherwise, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let filter = SeccompFilter::new(rules, otherwise, allow, TargetArch::x86_64)?;
    Ok([early_refusals(), filter.try_into()?].concat())
}

/// Linux runs a new filter for every system call number, which took most of a restore. These
/// instructions end that early for the numbers in each large gap between the allowed ones. They can
/// only kill, so the rules after them still decide what is allowed.
fn early_refusals() -> BpfProgram {
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let is_above = |number, jt, jf| instruction(libc::BPF_JMP | libc::BPF_JGT, number, jt, jf);
    let mut numbers = Vec::from_iter(ALLOWED.iter().map(|it| it.1 as u32).chain([u32::MAX]));
    numbers.sort_unstable();
    // The number is the first word of `seccomp_data`.
    let mut program = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0)];
    for pair in numbers.windows(2).rev().filter(|pair| pair[1] - pair[0] > 8) {
        let kill = instruction(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0);
        program.extend([is_above(pair[0], 0, 2), is_above(pair[1] - 1, 1, 0), kill]);
    }
    program
}

impl Arguments {
    fn describe(&self) -> String {
        match self {
            Self::Any => String::new(),
            Self::OneOf(_, values) => values.iter().map(|it| it.0).collect::<Vec<_>>().join(", "),
            Self::OwnKick => "SIGURG, to its own threads".into(),
        }
    }

    fn rules(&self) -> Result<Vec<SeccompRule>, BackendError> {
        // The kernel reads only the low half of each of these arguments.
        let is = |position, value| {
            SeccompCondition::new(position, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
        };
        match self {
            Self::Any => Ok(Vec::new()),
            Self::OneOf(position, values) => {
                values.iter().map(|value| SeccompRule::new(vec![is(*position, value.1)?])).collect()
            }
            Self::OwnKick => {
                let (process, signal) = (std::process::id().into(), libc::SIGURG as u64);
                Ok(vec![SeccompRule::new(vec![is(0, process)?, is(2, signal)?])?])
            }
        }
    }
}

#[cfg(test)]
mod tests;
