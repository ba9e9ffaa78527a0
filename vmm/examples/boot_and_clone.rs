//! Boots a kernel, waits for a text on its console, saves the VM and runs three clones of it.
//!
//! ```text
//! cargo run --release -p oncevm-vmm --example boot_and_clone -- VMLINUX TEXT [INITRAMFS]
//! ```
//!
//! With no initramfs, try the text `Freeing`: each clone then carries on with the boot, finds no
//! init program, and panics on its own.

use std::error::Error;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{env, fs};

use oncevm_vmm::{BootConfig, Host, Template, Vm};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let (Some(kernel), Some(text)) = (arguments.next(), arguments.next()) else {
        return Err("usage: boot_and_clone VMLINUX TEXT [INITRAMFS]".into());
    };
    let initramfs = arguments.next().map(fs::read).transpose()?.unwrap_or_default();

    let host = Host::open()?;
    let config = BootConfig::new(kernel).initramfs(initramfs).memory_mib(64);
    let (_ours, guests) = UnixStream::pair()?;
    let mut vm = Vm::boot(&host, &config, guests)?;
    vm.resume()?;
    while !vm.console().contains(&text) {
        if let Some(reason) = vm.wait(Duration::from_millis(1)) {
            print!("{}", vm.console());
            return Err(format!("the guest stopped before it printed {text:?}: {reason}").into());
        }
    }
    let dir = tempfile::tempdir()?;
    vm.save(dir.path())?;
    println!("{}", vm.console());

    let template = Template::open(&host, dir.path(), [])?.with_console();
    for number in 1..=3 {
        let (_ours, guests) = UnixStream::pair()?;
        let started = Instant::now();
        let mut clone = template.restore(guests)?;
        clone.resume()?;
        println!("clone {number} was restored in {:.2?}", started.elapsed());
        match clone.wait(Duration::from_secs(30)) {
            Some(reason) => println!("  it stopped: {reason}"),
            None => println!("  it still runs"),
        }
        println!("  its last line: {}", clone.console().lines().last().unwrap_or_default());
    }
    Ok(())
}
