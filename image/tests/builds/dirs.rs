//! Roots from directories, and what any foreign root is given.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::SystemTime;

use oncevm_image::Silent;

use crate::support::{FROM_DIR, Fixture, mode, names, text};

#[test]
fn a_root_gets_what_a_guest_needs_and_keeps_its_own() {
    let fixture = Fixture::new();
    fixture.write("root/etc/passwd", "user:x:7:7::/:/bin/false");
    fixture.write("root/etc/nsswitch.conf", "own");
    fixture.write("root/home/user/.profile", "kept");
    fixture.write("root/tmp/junk", "");
    symlink("/nowhere", fixture.path("root/link")).unwrap();
    let body = format!("{FROM_DIR}root.files.'/opt/added' = 'text'");
    let root = fixture.unpack(&fixture.build_here(&body));

    assert_eq!(names(root.clone()), "dev etc home link opt proc root run sys tmp var workspace");
    assert_eq!(
        text(root.join("etc/passwd")),
        "user:x:7:7::/:/bin/false\nroot:x:0:0:root:/root:/bin/sh\n\
         user1000:x:1000:1000:user:/home/user:/bin/sh\n"
    );
    assert_eq!(text(root.join("etc/group")), "root:x:0:\nuser:x:1000:\n");
    assert!(text(root.join("etc/hosts")).contains("localhost"));
    let kept = ["etc/nsswitch.conf", "home/user/.profile", "opt/added"];
    assert_eq!(kept.map(|name| text(root.join(name))), ["own", "kept", "text"]);
    assert_eq!((names(root.join("tmp")), mode(root.join("tmp"))), (String::new(), 0o1777));
    assert_eq!(names(fixture.path("root/etc")), "nsswitch.conf passwd");
}

#[test]
fn only_a_change_to_the_directory_builds_again() {
    let fixture = Fixture::with_dir();
    let build = || {
        let image = fixture.build_here(FROM_DIR);
        (image.digest().to_owned(), image.root_disk().metadata().unwrap().ino())
    };
    let path = |name| fixture.path("root").join(name);
    let mut last = build();
    File::open(path("a")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(build(), last);
    let elsewhere = Fixture::with_dir().build_here(FROM_DIR);
    assert_eq!(elsewhere.digest(), last.0);

    let changes: [&dyn Fn() -> std::io::Result<()>; 6] = [
        &|| fs::write(path("a"), "2"),
        &|| fs::set_permissions(path("a"), Permissions::from_mode(0o755)),
        &|| fs::rename(path("a"), path("b")),
        &|| fs::hard_link(path("b"), path("c")),
        &|| symlink("b", path("d")),
        &|| fs::remove_file(path("d")).and_then(|()| symlink("c", path("d"))),
    ];
    for change in changes {
        change().unwrap();
        let next = build();
        assert_ne!(next.0, last.0);
        last = next;
    }
}

#[test]
fn an_unusable_base_is_refused_with_the_cause() {
    let fixture = Fixture::with_dir();
    fixture.assert_refused("root.from.folder = '.'", "it holds the store");
    let stored = fixture.build_here(FROM_DIR);
    let message = fixture.store.rebuild(stored.recipe(), &Silent).unwrap_err().to_string();
    assert!(message.contains("only from its recipe's file"), "{message}");
}

#[test]
fn a_binary_file_is_copied_exactly_and_a_change_to_it_makes_a_new_disk() {
    let fixture = Fixture::with_dir();
    let body = format!("{FROM_DIR}root.copy.'/opt/bin/tool' = 'tool'");
    let large = b"text\r\n".repeat(1 << 18);
    for content in [&b"\x7fELF\0\r\n"[..], b"\xff\r\n", &large] {
        let tool = fixture.write("tool", content);
        fs::set_permissions(tool, Permissions::from_mode(0o700)).unwrap();
        let image = fixture.build_here(&body);
        let copy = fixture.unpack(&image).join("opt/bin/tool");
        assert!(fs::read(&copy).unwrap() == content && mode(copy) == 0o755);
        assert_eq!(fixture.image("demo").recipe(), image.recipe());
    }
    let stored = fixture.image("demo");
    assert!(!serde_json::to_string(stored.recipe()).unwrap().contains("source"));
}
