//! Downloads from a mirror that the test signs and serves.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};

use crate::support::{Fixture, failure, make_mirror, succeed, text};

const PACKAGE: &str = "debian/pool/base-files_1.deb";

#[test]
fn a_root_has_the_security_updates_and_only_what_its_packages_need() {
    let fixture = Fixture::new();
    let root = fixture.unpack(&fixture.build("demo", ""));
    assert_eq!(text(root.join("release")), "1\n");
    assert!(root.join("bin").is_symlink() && root.join("usr/bin/sh").is_file());
    assert!(!root.join("unwanted").exists());
    let root = fixture.unpack(&fixture.build("demo", "root.without = ['release']"));
    assert!(root.join("usr/bin/sh").is_file() && !root.join("release").exists());
}

#[test]
fn a_changed_package_or_list_or_another_key_is_refused() {
    let list = "debian-security/dists/bookworm-security/main/binary-amd64/Packages";
    let release = "debian/dists/bookworm/InRelease";
    for (file, cause) in [(PACKAGE, "listed SHA-256"), (list, "Packages"), (release, "signature")] {
        let fixture = Fixture::new();
        let path = fixture.mirror().join(file);
        let mut bytes = fs::read(&path).unwrap();
        bytes[60] ^= 1;
        fs::write(path, bytes).unwrap();
        let message = failure(&mut fixture.builder(&[], "demo", ""));
        assert!(message.contains(cause), "{message}");
        assert_eq!(["tmp", "disks"].map(|dir| fixture.count(dir)), [0, 0]);
    }
    let fixture = Fixture::new();
    let message = failure(fixture.builder(&[], "demo", "").env_remove("ONCEVM_DEBIAN_KEYRING"));
    assert!(message.contains("signature"), "{message}");
}

#[test]
fn a_mirror_without_security_updates_is_refused() {
    let fixture = Fixture::new();
    let moved = fixture.path("elsewhere");
    fs::rename(fixture.mirror().join("debian-security"), &moved).unwrap();
    let message = failure(&mut fixture.builder(&[], "demo", ""));
    assert!(message.contains("debian-security/dists/bookworm-security"), "{message}");
    let elsewhere = format!("file://{}/", moved.display());
    succeed(fixture.builder(&[], "demo", "").env("ONCEVM_DEBIAN_SECURITY_MIRROR", elsewhere));
}

#[test]
fn expired_lists_are_taken_only_from_a_mirror_that_is_said_to_be_frozen() {
    let fixture = Fixture::new();
    make_mirror(fixture.mirror(), "expired");
    let message = failure(fixture.builder(&[], "demo", "").env_remove("ONCEVM_DEBIAN_FROZEN"));
    assert!(message.contains("ONCEVM_DEBIAN_FROZEN=1"), "{message}");
    succeed(fixture.builder(&[], "demo", "").env("ONCEVM_DEBIAN_FROZEN", "1"));
}

/// A proxy in front of `mirror`, which sends only half of a package unless it is asked for the rest.
/// It reports each request's path and first byte.
fn breaking_proxy(mirror: PathBuf) -> (String, Receiver<(String, usize)>) {
    let (listener, (seen, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            // When one transfer breaks, curl closes its other connections.
            let Some(url) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            let path = url.strip_prefix("http://mirror.invalid/").unwrap();
            let range = head.iter().find_map(|line| line.strip_prefix("Range: bytes="));
            let start = range.map_or(0, |it| it.trim_end_matches('-').parse().unwrap());
            let file = fs::read(mirror.join(path)).unwrap();
            let (size, status) = (file.len(), if start > 0 { 206 } else { 200 });
            let end = if start == 0 && path == PACKAGE { size / 2 } else { size };
            let head = format!(
                "HTTP/1.1 {status} OK\r\nConnection: close\r\nContent-Length: {}\r\n\
                 Content-Range: bytes {start}-{}/{size}\r\n\r\n",
                size - start,
                size.saturating_sub(1)
            );
            let _ = seen.send((path.to_owned(), start));
            let _ = client.write_all(&[head.as_bytes(), &file[start..end]].concat());
        }
    });
    (url, requests)
}

#[test]
fn downloads_go_through_the_proxy_and_a_broken_one_is_resumed() {
    let fixture = Fixture::new();
    let (proxy, requests) = breaking_proxy(fixture.mirror().into());
    let mut builder = fixture.builder(&[], "demo", "");
    builder.env("ONCEVM_DEBIAN_MIRROR", "http://mirror.invalid/debian").env("http_proxy", proxy);
    succeed(builder.env_remove("no_proxy").env_remove("NO_PROXY"));
    let starts = requests.try_iter().filter(|(path, _)| path == PACKAGE).map(|(_, start)| start);
    let half = fs::metadata(fixture.mirror().join(PACKAGE)).unwrap().len() as usize / 2;
    assert_eq!(Vec::from_iter(starts), [0, half]);
}

#[test]
fn a_mirror_that_does_not_answer_is_named_without_its_password() {
    let fixture = Fixture::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let mut builder = fixture.builder(&[], "demo", "");
    builder.env("ONCEVM_DEBIAN_MIRROR", format!("http://me:hunter2@{address}/debian"));
    let message = failure(builder.env("no_proxy", "*"));
    assert!(message.contains(&format!("http://{address}/debian/dists/")), "{message}");
    assert!(message.contains("ONCEVM_DEBIAN_MIRROR") && !message.contains("hunter2"), "{message}");
}
