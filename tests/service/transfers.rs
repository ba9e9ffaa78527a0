//! A large file and a large tree, in and out of a sandbox. `make workbench` runs them at full size.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use oncevm_test_support::processes::status;
use serde_json::json;

use crate::support::*;

type Upload<'a> = &'a dyn Fn(&mut dyn Write);

/// Runs curl, and gives what `read` makes of its output.
fn curl<T>(
    sandbox: &Remote,
    route: &str,
    upload: Option<Upload>,
    read: impl FnOnce(&mut dyn Read) -> T,
) -> T {
    let mut command = Command::new("curl");
    command.args(["-q", "--silent", "--show-error", "--fail", "--noproxy", "*"]);
    command.args(upload.iter().flat_map(|_| ["--upload-file", "-"]));
    command.arg(format!("http://{}{}{route}", sandbox.server.address, sandbox.path));
    let (mut child, started) =
        (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), Instant::now());
    if let Some(write) = upload {
        write(&mut child.stdin.take().unwrap());
    }
    let found = read(child.stdout.as_mut().unwrap());
    io::copy(child.stdout.as_mut().unwrap(), &mut io::sink()).unwrap();
    assert!(child.wait().unwrap().success());
    println!("{} {route}: {:.1?}", if upload.is_some() { "in " } else { "out" }, started.elapsed());
    found
}

fn noise(length: u64) -> impl Read {
    blake3::Hasher::new().finalize_xof().take(length)
}

fn digest(bytes: impl Read) -> blake3::Hash {
    blake3::Hasher::new().update_reader(bytes).unwrap().finalize()
}

fn peak_kib(server: &Server) -> u64 {
    status(server.process.id(), "VmHWM").unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

fn round_trip(sandbox: &Remote, megabytes: u64, files: usize) {
    let (route, length) = (format!("/file?path={megabytes}MB"), megabytes * 1_000_000);
    curl(sandbox, &route, Some(&|out| _ = io::copy(&mut noise(length), out).unwrap()), |_| ());
    assert_eq!(curl(sandbox, &route, None, |bytes| digest(bytes)), digest(noise(length)));

    let route = format!("/archive?path={files}-files");
    let names: Vec<_> = (0..files).map(|index| format!("{:03}/{index:05}", index / 100)).collect();
    let pack = |out: &mut dyn Write| {
        let mut archive = tar::Builder::new(out);
        for name in &names {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, name.as_bytes()).unwrap();
        }
    };
    curl(sandbox, &route, Some(&pack), |_| ());
    let unpacked = curl(sandbox, &route, None, |bytes| {
        let mut archive = tar::Archive::new(bytes);
        let entries = archive.entries().unwrap().map(Result::unwrap).filter(|it| it.size() > 0);
        let named = entries.map(|it| (it.path().unwrap().display().to_string(), it));
        Vec::from_iter(named.map(|(name, file)| (name, io::read_to_string(file).unwrap())))
    });
    assert!(unpacked.iter().map(|(name, text)| (name, text)).eq(names.iter().zip(&names)));
}

#[test]
#[ignore = "moves many megabytes"]
fn large_transfers_use_bounded_memory() {
    let (image, megabytes, files) = match std::env::var("ONCEVM_LARGE_IMAGE") {
        Ok(image) => (image, 200, 10_000),
        Err(_) => ("bash".into(), 20, 500),
    };
    let server = serve("executor.warm_on_use = 0\nceilings.lifetime_ms = 3_600_000");
    let sandbox = Remote::start(&server, &[], json!({"image": image, "lifetime_ms": 3_600_000}));
    round_trip(&sandbox, megabytes / 10, files / 10);
    let before = peak_kib(&server);
    round_trip(&sandbox, megabytes, files);
    // The kernel's high-water mark is approximate, and can fall a little.
    let growth = peak_kib(&server).saturating_sub(before);
    println!("the service's peak memory grew by {growth} KiB");
    assert!(growth < 8 << 10);
}
