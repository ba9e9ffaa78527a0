//! What a guest has, and what it lacks.

use std::sync::LazyLock;

use oncevm_executor::Status;

use crate::support::*;

/// Two vCPUs, and a kernel that panics when memory runs out, which a job can soon bring about.
static ODD_MACHINE: LazyLock<&str> = LazyLock::new(|| {
    python_variant("test-two-vcpus", |machine| {
        (machine.vcpus, machine.memory_mib) = (2, 80);
        machine.kernel_arguments = "sysctl.vm.panic_on_oom=2".into();
    })
});

#[test]
fn the_only_interface_is_loopback() {
    let code = "import _socket as socket\n\
                print(socket.if_nameindex())\n\
                print(open('/proc/net/route').read().splitlines()[1:])";
    assert_eq!(output(python(code)), "[(1, 'lo')]\n[]\n");
}

#[test]
fn a_job_is_not_root_and_cannot_change_the_system() {
    let code = "import os\n\
                print(os.getuid(), os.getgid(), os.getgroups(), os.getcwd())\n\
                print([p for p in ['/', '/usr/bin', '/dev/vda', '/run/oncevm/runner'] if os.access(p, os.W_OK)])";
    assert_eq!(output(python(code)), "1000 1000 [] /workspace\n[]\n");
}

#[test]
fn two_vcpus_survive_a_restore() {
    let code = "import os\n\
                for cpu in [1, 0, 1]:\n    \
                    os.sched_setaffinity(0, {cpu})\n    \
                    print(open('/proc/self/stat').read().split()[38], end=' ')\n\
                print(os.cpu_count())";
    assert_eq!(output(python(code).image(*ODD_MACHINE)), "1 0 1 2\n");
}

#[test]
fn a_kernel_panic_is_a_crash() {
    let code = "import os\n\
                os.posix_fallocate(os.open('/tmp/x', os.O_CREAT | os.O_WRONLY), 0, 100 << 20)";
    let run = ending(Status::Crashed, python(code).image(*ODD_MACHINE));
    assert!(run.error.unwrap().message.contains("it reset the machine"));
}

/// On software KVM the kernel cannot save the AVX registers, so programs must not be offered them.
#[test]
fn programs_are_offered_only_the_registers_that_the_kernel_saves() {
    let code = "import _ctypes, mmap\n\
                class Int(_ctypes._SimpleCData): _type_ = 'i'\n\
                page = mmap.mmap(-1, 4096, prot=7)\n\
                # If CPUID says that XSAVE is on, return XGETBV, and else zero.\n\
                page.write(bytes.fromhex('53 b801000000 0fa2 31c0 0fbae11b 7305 31c9 0f01d0 5b c3'))\n\
                xcr0 = _ctypes.call_function(_ctypes.addressof(Int.from_buffer(page)), ())\n\
                print(bool(xcr0 & 4) == ('avx' in open('/proc/cpuinfo').read().split()))";
    assert_eq!(output(python(code)), "True\n");
}
