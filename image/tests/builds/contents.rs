//! What a recipe's `[root]` section puts on the disk, and what its steps can reach.

use std::fs;
use std::process::Command;

use crate::support::{FROM_DIR, Fixture, attributes, failure, mode, succeed, text};

#[test]
fn entries_and_steps_shape_the_disk_whatever_the_umask() {
    let fixture = Fixture::new();
    let body = r##"[root]
        directories = ["/opt/a/b"]
        files = { "/bin/hello" = "#!/bin/sh\necho hello", "/etc/hosts" = "mine" }
        symlinks = { "/usr/bin/hi" = "hello" }
        prepare = [
            ["sh", "-c", "hi > /opt/out; stat -c %Y /etc/hosts >> /opt/out; echo > /tmp/litter"],
            ["sh", "-c", "chmod 6755 /bin/cat; mkdir -p /opt/shut; chmod 0 /opt/shut"],
            ["chmod", "u-s", "/bin/cleared"],
        ]"##;
    succeed(&mut fixture.builder(&["sh", "-c", "umask 077; exec \"$@\"", "sh"], "demo", body));
    let image = fixture.image("demo");
    let root = fixture.unpack(&image);

    let mode = |path| mode(root.join(path));
    assert_eq!(["", "opt/a/b", "usr/bin/hello"].map(mode), [0o755; 3]);
    assert_eq!(
        ["/usr/bin/cat", "/opt/shut"].map(|it| attributes(&image, it)),
        ["0:0 6755", "0:0 0"]
    );
    let packaged = ["/usr/bin/kept", "/usr/bin/cleared"].map(|it| attributes(&image, it));
    assert_eq!(packaged, ["0:0 4755", "0:0 755"]);
    assert_eq!(["etc/hosts", "opt/out", "tmp"].map(mode), [0o644, 0o644, 0o1777]);
    assert_eq!(text(root.join("etc/hosts")), "mine");
    let packed_time = succeed(Command::new("stat").args(["-c", "%Y"]).arg(root.join("etc/hosts")));
    assert_eq!(text(root.join("opt/out")), format!("hello\n{packed_time}"));
    for dir in ["workspace", "home/user", "tmp", "var/tmp", "run", "proc", "sys", "dev"] {
        assert_eq!(fs::read_dir(root.join(dir)).unwrap().count(), 0, "{dir}");
    }
    assert_eq!(fixture.count("tmp"), 0);
    succeed(Command::new("chmod").args(["-R", "u+rwx"]).arg(root));
}

#[test]
fn a_recipe_gives_a_tree_to_a_user_without_following_its_links() {
    let fixture = Fixture::with_dir();
    let body = format!("{FROM_DIR}root.files.'/srv/b/c' = ''\nroot.symlinks.'/srv/link' = '/a'\n");
    let image = fixture.build_here(&format!("{body}root.owners.'/srv' = [7, 8]"));
    let found = ["/srv", "/srv/b/c", "/srv/link"].map(|path| attributes(&image, path));
    assert_eq!(found, ["7:8 755", "7:8 644", "7:8 777"]);
    assert!(attributes(&image, "/a").starts_with("0:0 "));
    fixture.assert_refused(&format!("{body}root.owners.'/missing' = [7, 8]"), "image's /missing");
}

#[test]
fn a_step_has_no_network_privilege_host_files_or_host_environment() {
    let fixture = Fixture::new();
    let script = format!(
        "test ! -e {} && (stat /proc/self/ns/net; cat /proc/self/status; env) > /seen; sleep 999 &",
        fixture.path("bin").display()
    );
    let body = format!("root.prepare = [['sh', '-c', {script:?}]]");
    succeed(fixture.builder(&[], "demo", &body).env("HOST_ONLY", "1"));
    let root = fixture.unpack(&fixture.image("demo"));
    let seen = text(root.join("seen"));

    let host_network = fs::read_link("/proc/self/ns/net").unwrap();
    assert!(seen.contains("net:[") && !seen.contains(host_network.to_str().unwrap()), "{seen}");
    for expected in ["Uid:\t1000", "CapEff:\t0000000000000000", "HOME=/home/user"] {
        assert!(seen.contains(expected), "{expected} is not in {seen}");
    }
    assert!(!seen.contains("HOST_ONLY"));
}

#[test]
fn links_in_the_tree_never_lead_to_the_hosts_files() {
    let fixture = Fixture::new();
    let outside = fixture.path("outside");
    fs::create_dir(&outside).unwrap();
    let links = format!("'/a' = {outside:?}, '/a/x' = 'x', '/b' = '../../../..', '/b/y' = 'y'");
    let root = fixture.unpack(&fixture.build("demo", &format!("root.symlinks = {{ {links} }}")));
    assert!(root.join("y").is_symlink() && !fixture.path("y").is_symlink());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
}

#[test]
fn a_failed_step_shows_the_end_of_its_output_and_keeps_the_old_image() {
    let fixture = Fixture::new();
    let old = fixture.build("demo", "");
    let script = "i=0; while [ $((i += 1)) -le 99 ]; do echo line $i.; done; exit 3";
    let body = format!("root.prepare = [['sh', '-c', {script:?}]]");
    let message = failure(&mut fixture.builder(&[], "demo", &body));
    assert!(message.contains("in the image: exit status: 3"), "{message}");
    assert!(message.ends_with("line 99.\n") && !message.contains("line 1."), "{message}");
    assert_eq!(fixture.image("demo").digest(), old.digest());
    assert_eq!(fixture.count("tmp"), 0);
}

#[test]
fn an_entry_cannot_replace_a_directory_or_follow_a_loop() {
    for (body, cause) in [
        ("root.files.'/usr' = ''", "cannot replace the image's /usr: Is a directory"),
        ("root.symlinks = { '/a' = 'a', '/a/b' = 'c' }", "Too many levels of symbolic links"),
    ] {
        let message = failure(&mut Fixture::new().builder(&[], "demo", body));
        assert!(message.contains(cause), "{message}");
    }
}
