//! Builds that are killed, run out of space, race each other, or run on an unsuitable host.

use std::fs;

use crate::support::{Fixture, age, failure, wait_until};

/// How many processes have `marker` in their command line.
fn processes_with(marker: &str) -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let commands = processes.filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    commands.filter(|command| String::from_utf8_lossy(command).contains(marker)).count()
}

fn kill_and_recover(fixture: &Fixture, body: &str, has_started: impl Fn() -> bool) {
    let marker = fixture.path("").display().to_string();
    let mut builder = fixture.start("demo", body, "log");
    wait_until(has_started);
    assert!(processes_with(&marker) > 0);
    builder.kill().unwrap();
    builder.wait().unwrap();

    wait_until(|| processes_with(&marker) == 0);
    assert_eq!(["tmp", "images", "disks"].map(|dir| fixture.count(dir)), [1, 0, 0]);
    let _ = fs::remove_file(fixture.path("bin/hold"));
    fixture.build("demo", "");
    assert_eq!(fixture.count("tmp"), 0);
}

#[test]
fn sigkill_during_the_download_leaves_no_process_and_the_next_build_sweeps() {
    let fixture = Fixture::new();
    fixture.write("bin/hold", "");
    kill_and_recover(&fixture, "", || fixture.downloads() == 1);
}

#[test]
fn sigkill_during_a_step_leaves_no_process_and_the_next_build_sweeps() {
    let fixture = Fixture::new();
    let script = "mkdir -p /shut/in; chmod 0 /shut; (echo > /started; sleep 999; :) & wait";
    let body = format!("root.prepare = [['sh', '-c', {script:?}, {:?}]]", fixture.path("marker"));
    kill_and_recover(&fixture, &body, || {
        let work = fs::read_dir(fixture.store.path().join("tmp")).into_iter().flatten();
        work.flatten().any(|work| work.path().join("root/started").exists())
    });
}

#[test]
fn a_no_op_build_cleans_up_after_one_that_died_while_publishing() {
    let fixture = Fixture::new();
    fixture.build("demo", "");
    let dead = fixture.store.temp_dir().unwrap().path().to_owned();
    fs::create_dir(dead).unwrap();
    fs::write(fixture.store.path().join("disks/replaced.erofs"), "").unwrap();
    fixture.build("demo", "");
    assert_eq!((fixture.count("tmp"), fixture.count("disks"), fixture.downloads()), (0, 1, 1));
}

#[test]
fn work_from_another_boot_is_swept_only_once_it_is_old() {
    let fixture = Fixture::new();
    let [recent, old] = ["recent", "old"].map(|name| fixture.store.path().join("tmp").join(name));
    fs::create_dir_all(&recent).unwrap();
    fs::create_dir_all(&old).unwrap();
    age(&old, 1);
    fixture.build("demo", "");
    assert!(recent.exists() && !old.exists());
}

#[test]
fn of_two_builders_one_builds_and_the_other_waits_and_reuses() {
    let fixture = Fixture::new();
    fixture.write("bin/hold", "");
    let first = fixture.start("demo", "", "first.log");
    wait_until(|| fixture.downloads() == 1);
    let second = fixture.start("demo", "", "second.log");
    wait_until(|| fixture.read("second.log").contains("Waiting"));
    // A different root goes ahead, and its sweep must spare the first's directory.
    let third = fixture.start("other", "root.directories = ['/x']", "third.log");
    wait_until(|| fixture.downloads() == 2);
    assert_eq!(fixture.count("tmp"), 2);

    fs::remove_file(fixture.path("bin/hold")).unwrap();
    for mut builder in [first, second, third] {
        assert!(builder.wait().unwrap().success());
    }
    assert_eq!(fixture.read("second.log"), "Waiting for another build of this root disk\n");
    assert_eq!((fixture.downloads(), fixture.store.list().unwrap().len()), (2, 2));
}

#[test]
fn a_full_disk_is_named_and_nothing_is_published() {
    let fixture = Fixture::new();
    let body = "root.prepare = [['sh', '-c', 'cat /bin/s* > /big']]";
    let disk_bytes = fixture.build("demo", body).size_bytes();

    let mut stages = Vec::new();
    // A build needs room for the tree and for the disk, which is about as large.
    for percent in [1, 50, 97, 120, 160, 199] {
        let script = format!(
            "mount -t tmpfs -o size={} small \"$ONCEVM_HOME\" || exit 2; \"$@\"; status=$?
             find \"$ONCEVM_HOME\" -mindepth 2 ! -path '*/locks/*' -printf 'left: %p\\n' >&2
             exit $status",
            disk_bytes * percent / 100
        );
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"];
        let message = failure(&mut fixture.builder(&wrapper, "demo", body));
        assert!(message.contains("no space left on the disk; free some"), "{percent}%: {message}");
        assert!(!message.contains("left: "), "{percent}%: {message}");
        stages.push(message);
    }
    for stage in ["cannot fetch", "cannot pack"] {
        assert!(stages.iter().any(|message| message.contains(stage)), "{stages:?}");
    }
}

#[test]
fn a_build_with_neither_user_namespaces_nor_a_vm_is_told_so_before_any_download() {
    let fixture = Fixture::new();
    // This limit belongs to the new namespace, not to the host.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces && exec \"$@\"";
    let wrapper = ["unshare", "--map-root-user", "sh", "-c", script, "sh"];
    let message = failure(&mut fixture.builder(&wrapper, "demo", ""));
    assert!(message.contains("needs a VM or unprivileged user namespaces"), "{message}");
    assert_eq!(fixture.downloads(), 0);
}

#[test]
fn a_missing_tool_is_named_with_the_command_that_installs_it() {
    let fixture = Fixture::new();
    let mut builder = fixture.builder(&[], "demo", "");
    let message = failure(builder.env("PATH", fixture.path("empty")));
    assert!(message.starts_with("the build needs curl, mkfs.erofs"), "{message}");
    assert!(message.contains("sudo dnf install curl erofs-utils"), "{message}");
}
