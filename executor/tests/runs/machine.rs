//! What a guest has, and what it lacks.

use std::io::ErrorKind;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use oncevm_executor::{Error, Status};

use crate::support::*;

/// Two vCPUs, and a kernel that panics when memory runs out, which a job can easily cause.
static SMP_PANIC_MACHINE: LazyLock<&str> = LazyLock::new(|| {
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
    assert_eq!(output(python(code)), "1000 1000 [1000] /workspace\n[]\n");
}

#[test]
fn two_vcpus_survive_a_restore() {
    let code = "import os\n\
                for cpu in [1, 0, 1]:\n    \
                    os.sched_setaffinity(0, {cpu})\n    \
                    print(open('/proc/self/stat').read().split()[38], end=' ')\n\
                print(os.cpu_count())";
    assert_eq!(output(python(code).image(*SMP_PANIC_MACHINE)), "1 0 1 2\n");
}

#[test]
fn a_kernel_panic_is_a_crash() {
    let code = "import os\n\
                os.posix_fallocate(os.open('/tmp/x', os.O_CREAT | os.O_WRONLY), 0, 100 << 20)";
    let run = run_expecting(Status::Crashed, python(code).image(*SMP_PANIC_MACHINE));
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

/// Little memory, a slow scratch disk, and programs that run as root.
static SCRATCH_MACHINE: LazyLock<&str> = LazyLock::new(|| {
    python_variant("test-scratch", |machine| {
        (machine.memory_mib, machine.user) = (80, Some([0, 0]));
        (machine.scratch_mib, machine.scratch_mib_per_second) = (Some(32), Some(4));
    })
});

#[test]
#[ignore = "boots an image, and fills a disk"]
fn a_scratch_disk_is_private_capped_and_copied_by_a_fork() {
    let original = sandbox(*SCRATCH_MACHINE);
    let forget = "sync; echo 3 > /proc/sys/vm/drop_caches";
    let started = Instant::now();
    let sum = stdout_of(&original, &format!("head -c 12M /dev/urandom > a; {forget}; md5sum a"));
    // Written and read, at 4 MiB a second.
    assert!(started.elapsed() > Duration::from_secs(5));

    let copy = original.fork().unwrap();
    stdout_of(&original, &format!("dd if=/dev/zero of=a bs=1M count=1 conv=notrunc; {forget}"));
    stdout_of(&copy, &format!("echo b > b; {forget}"));
    let grandchild = copy.fork().unwrap();
    drop(copy);
    assert_eq!(stdout_of(&grandchild, &format!("{forget}; md5sum a; cat b")), format!("{sum}b\n"));
    assert_ne!(stdout_of(&original, "md5sum a"), sum);

    let full = original.write_file("endless", std::io::repeat(1)).unwrap_err();
    assert!(matches!(full, Error::Guest { kind: ErrorKind::StorageFull, .. }), "{full}");
    let fresh = python("print(__import__('os').listdir())").image(*SCRATCH_MACHINE);
    assert_eq!(output(fresh.clone()), "['main.py']\n");
    let run = run_expecting(Status::LimitExceeded, fresh.file("large", vec![1; 33 << 20]));
    assert_eq!(error_kind(&run), "FilesTooLarge");
}

#[test]
#[ignore = "boots an image"]
fn deletions_from_the_image_show_in_a_diff() {
    let script = "rm /etc/hostname; cd /usr/share; mv base-files moved; rm -r moved/profile; mv moved base-files
                  rm -r /usr/lib/python3.13/wsgiref/__pycache__; mkdir /usr/lib/python3.13/wsgiref/__pycache__";
    let job = command(*SCRATCH_MACHINE, ["sh", "-ec", script]).diff();
    let lines = summary(&run_expecting(Status::Ok, job).changes.unwrap());
    let (cached, others): (Vec<_>, Vec<_>) =
        lines.iter().partition(|it| it.contains("__pycache__/"));
    assert_eq!(
        others,
        ["Deleted File /etc/hostname", "Deleted File /usr/share/base-files/profile"]
    );
    assert!(cached.len() > 3 && cached.iter().all(|line| line.starts_with("Deleted File")));
}

#[test]
#[ignore = "touches all of the guest's memory"]
fn running_out_of_memory_ends_a_command_and_leaves_its_sandbox_and_its_diff() {
    let hog = shell("echo a > a; exec dd if=/dev/zero of=/dev/null bs=66M count=1")
        .wall_time(LONG_TIMEOUT)
        .diff();
    let sandbox = sandbox(*SCRATCH_MACHINE);
    for run in [sandbox.run(hog.clone()).unwrap(), run(hog.image(*SCRATCH_MACHINE))] {
        assert_eq!(run.status, Status::OutOfMemory);
        assert_eq!(summary(&run.changes.unwrap()), ["Added File /workspace/a"]);
    }
    assert_eq!(stdout_of(&sandbox, "cat a"), "a\n");
}
