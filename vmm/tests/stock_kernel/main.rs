//! Debian's own kernel and drivers on our devices. `scripts/stock-kernel` prepares and runs it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use oncevm_vmm::{BootConfig, Host, Template, Vm};

const SIZE: usize = 1 << 20;

fn given(name: &str) -> PathBuf {
    std::env::var_os(name).expect("scripts/stock-kernel sets it").into()
}

fn blank() -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(SIZE as u64).unwrap();
    file
}

fn pattern(seed: usize) -> Vec<u8> {
    (0..SIZE).map(|at| (at * seed % 251) as u8).collect()
}

/// The guest writes `new` to its scratch disk, and answers with what was there.
fn swap(vm: &Vm, mut channel: &UnixStream, new: &[u8]) -> Vec<u8> {
    let (mut old, timeout) = (vec![0; SIZE], Some(Duration::from_secs(600)));
    channel.set_read_timeout(timeout).and(channel.set_write_timeout(timeout)).unwrap();
    let done = channel.write_all(new).and_then(|()| channel.read_exact(&mut old));
    done.unwrap_or_else(|error| panic!("{error}, after:\n{}", vm.console()));
    old
}

#[test]
fn it_mounts_a_disk_writes_another_and_talks_before_and_after_a_snapshot() {
    let (host, dir) = (Host::open().unwrap(), given("ONCEVM_STOCK_KERNEL"));
    let root = || File::open(given("ONCEVM_ROOT_DISK")).unwrap();
    let config = BootConfig::new(dir.join("vmlinux"))
        .initramfs(fs::read(dir.join("initramfs")).unwrap())
        // The rig hides `xsetbv` from KVM, and Linux would warn of that.
        .arguments("cryptomgr.notests noxsave")
        .memory_mib(384)
        .disk(root())
        .scratch(blank(), blank(), 200.try_into().unwrap());
    let (channel, guests) = UnixStream::pair().unwrap();
    let mut vm = Vm::boot(&host, &config, guests).unwrap();
    vm.resume().unwrap();
    assert!(swap(&vm, &channel, &pattern(3)) == pattern(0));
    assert!(swap(&vm, &channel, &pattern(5)) == pattern(3));
    let console = vm.console();
    println!("{console}");
    for complaint in ["unchecked MSR access", "WARNING:", "I/O error"] {
        assert!(!console.contains(complaint), "the kernel said {complaint:?}");
    }

    let saved = tempfile::tempdir().unwrap();
    vm.save(saved.path()).unwrap();
    let template = Template::open(&host, saved.path(), [root()]).unwrap().with_console();
    for seed in [7, 11] {
        let (channel, guests) = UnixStream::pair().unwrap();
        let mut clone = template.restore_with_scratch(guests, Some(blank())).unwrap();
        clone.resume().unwrap();
        assert!(swap(&clone, &channel, &pattern(seed)) == pattern(5));
        assert!(swap(&clone, &channel, &pattern(0)) == pattern(seed));
    }
}
