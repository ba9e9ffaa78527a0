//! Roots from tar files, valid and malicious.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use tar::EntryType;

use crate::support::{Fixture, attributes, names, succeed, text};
use crate::tars::{Tar, gzip, zstd};

const FROM_TAR: &str = "root.from.tar = 'root.tar'";

#[test]
fn every_compression_gives_the_same_disk() {
    let long = format!("opt/{}", "n".repeat(200));
    let tar = Tar::default().dir("./", 0o700).file("./.wh.plain", "a").file(&long, "b").finish();
    let fixture = Fixture::new();
    fixture.write("root.tar", &tar);
    let image = fixture.build_here(FROM_TAR);
    let root = fixture.unpack(&image);
    assert_eq!([text(root.join(".wh.plain")), text(root.join(long))], ["a", "b"]);

    for bytes in [gzip(&tar), [gzip(&tar[..600]), gzip(&tar[600..])].concat(), zstd(&tar)] {
        fixture.write("root.tar", bytes);
        assert_eq!(fixture.build_here(FROM_TAR).digest(), image.digest());
    }
    fixture.write("root.tar", Tar::default().file("other", "").finish());
    assert_ne!(fixture.build_here(FROM_TAR).root_digest(), image.root_digest());
}

#[test]
fn what_gnu_tar_writes_is_understood() {
    let fixture = Fixture::new();
    let pack = |options: &str| {
        let script = format!(
            "mkdir -p in && cd in && truncate -s 1M holes && echo end >> holes && \
             echo long > {} && tar {options} -cf ../root.tar .",
            "n".repeat(150)
        );
        succeed(Command::new("sh").args(["-c", &script]).current_dir(fixture.path("")));
    };
    for options in ["--format=gnu --sparse --gzip", "--format=pax"] {
        pack(options);
        let root = fixture.unpack(&fixture.build_here(FROM_TAR));
        assert!(text(root.join("holes")) == "\0".repeat(1 << 20) + "end\n");
        assert_eq!(text(root.join("n".repeat(150))), "long\n");
    }
    pack("--format=pax --sparse");
    fixture.assert_refused(FROM_TAR, "pack it without --sparse");
}

#[test]
fn links_never_lead_out_of_the_root() {
    let fixture = Fixture::new();
    let secret = fixture.write("outside/secret", "the host's").display().to_string();
    let outside = fixture.path("outside").display().to_string();
    let links =
        || Tar::default().symlink("absolute", &outside).symlink("relative", "../../../../outside");

    for target in ["absolute/secret", "relative/secret", "../../../../outside/secret", &secret] {
        fixture.write("root.tar", links().hard_link("stolen", target).finish());
        fixture.assert_refused(FROM_TAR, "which is not a file in the archive");
    }

    let tar = links().file("absolute/one", "1").file("relative/two", "2");
    let tar = tar.symlink("inside", "/opt").file("inside/three", "3");
    let tar = tar.symlink("file", &secret).hard_link("twin", "file").file("file", "ours");
    // The build itself writes to these.
    let tar = tar.symlink("etc", &outside).symlink("var", &outside).symlink("run", &outside);
    fixture.write("root.tar", tar.finish());
    let root = fixture.unpack(&fixture.build_here(FROM_TAR));
    assert_eq!(text(root.join("opt/three")), "3");
    assert_eq!([text(root.join("outside/two")), text(root.join("file"))], ["2", "ours"]);
    assert!(root.join("twin").is_symlink());
    assert_eq!(names(fixture.path("outside")), "secret");
    assert_eq!(fixture.read("outside/secret"), "the host's");
    assert_eq!(fixture.path("outside/secret").metadata().unwrap().nlink(), 1);
}

#[test]
fn devices_are_left_out_and_modes_are_kept() {
    let tar = Tar::default()
        .entry(EntryType::Regular, "opt/su", 0o6755, "", "x")
        .file("opt/disk", "replaced")
        .entry(EntryType::Block, "opt/disk", 0o666, "", "")
        .entry(EntryType::Char, "opt/null", 0o666, "", "")
        .hard_link("opt/null-again", "opt/null")
        .entry(EntryType::Fifo, "opt/pipe", 0o666, "", "")
        .dir("opt/shut", 0o2000)
        .file("opt/shut/inside", "");
    let fixture = Fixture::new();
    fixture.write("root.tar", tar.finish());
    let image = fixture.build_here(FROM_TAR);
    assert_eq!(names(fixture.unpack(&image).join("opt")), "shut su");
    assert_eq!(["/opt/su", "/opt/shut"].map(|it| attributes(&image, it)), ["0:0 6755", "0:0 2000"]);
}

#[test]
fn a_bad_archive_is_refused_with_the_cause() {
    let tar = Tar::default;
    let whole = tar().file("a", &"x".repeat(2000)).finish();
    let damaged = |mut bytes: Vec<u8>, from_end: usize| {
        let at = bytes.len() - from_end;
        bytes[at] ^= 1;
        bytes
    };
    let mut huge = tar::Header::new_gnu();
    huge.set_path("huge").unwrap();
    huge.set_size(1 << 50);
    huge.set_cksum();
    let fixture = Fixture::new();
    for (bytes, cause) in [
        (tar().file("a/../../b", "").finish(), r#""a/../../b": its name has "..""#),
        (tar().file(&"n".repeat(2 << 20), "").finish(), "a header or the trailer is too large"),
        (tar().file(&"d/".repeat(300), "").finish(), "more than 256 directories deep"),
        (tar().symlink("a", "a").file("a/b", "").finish(), "levels of symbolic links"),
        (tar().dir("a", 0o755).hard_link("b", "a").finish(), "not a file in the archive"),
        (tar().symlink(".", "/").finish(), "the root must be a directory"),
        (tar().entry(EntryType::new(b'M'), "a", 0, "", "").finish(), "unknown tar type 'M'"),
        (huge.as_bytes().to_vec(), "at most 64 GiB"),
        (whole[..1000].to_vec(), "truncated"),
        (damaged(gzip(&whole), 6), "checksum"),
        (damaged(zstd(&whole), 1), "checksum"),
        (b"\x28\xb5\x2f\xfd\x00\xa8".to_vec(), "window is over 100 MiB"),
        (b"\xfd7zXZ\0 and more".to_vec(), "compressed with xz"),
        (b"words ".repeat(200), "not a tar file"),
        (Vec::new(), "holds no files"),
    ] {
        fixture.write("root.tar", bytes);
        fixture.assert_refused(FROM_TAR, cause);
    }
    fixture.assert_refused("root.from.tar = 'absent'", "cannot find root.from at");
    fixture.assert_refused("root.from.tar = 'bin'", "not a regular file");
    fixture.assert_refused("root.from.folder = 'root.tar'", "not a directory");
    assert_eq!(fixture.count("images"), 0);
}
