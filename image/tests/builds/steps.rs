//! `root.steps`, with a stand-in for the VM.

use std::cell::Cell;
use std::{fs, io};

use oncevm_image::{Changed, Silent};

use crate::support::{FROM_DIR, Fixture, attributes, fake, names, text};

#[test]
fn steps_see_the_root_so_far_and_their_changes_stay_inside_it() {
    let fixture = Fixture::new();
    fixture.write("root/opt/old", "base");
    fs::create_dir(fixture.path("outside")).unwrap();
    let runs = Cell::new(0);
    let guests = fake(|task, apply| {
        runs.set(runs.get() + 1);
        assert_eq!(task.commands, [["make", "all"], ["make", "install"]]);
        assert!(task.image.recipe().env.contains_key("A"));
        assert_eq!(names(fixture.unpack(task.image).join("opt")), "added old");
        apply("/opt/old".as_ref(), Changed::Deleted)?;
        apply("/opt/tool".as_ref(), Changed::File(0o4755, &mut &b"made"[..]))?;
        apply("/opt/tool".as_ref(), Changed::Owner([5, 6]))?;
        apply("/home/user/first".as_ref(), Changed::File(0o644, &mut &b"linked"[..]))?;
        apply("/second".as_ref(), Changed::HardLink("/home/user/first".as_ref()))?;
        apply("/workspace/litter".as_ref(), Changed::Directory(0o755))?;
        apply("/out".as_ref(), Changed::Symlink(&fixture.path("outside")))?;
        apply("/host".as_ref(), Changed::Symlink(&fixture.path("root/opt")))?;
        assert!(apply("/stolen".as_ref(), Changed::HardLink("/host/old".as_ref())).is_err());
        apply("/out/escaped".as_ref(), Changed::Directory(0o755))
    });
    let recipe = |rest: &str| {
        let steps = "root.steps = [['make', 'all'], ['make', 'install']]";
        fixture.recipe("demo", &format!("{FROM_DIR}{steps}\nroot.files.'/opt/added' = ''\n{rest}"))
    };
    let build = |rest| fixture.store.build_with(&recipe(rest), &Silent, &guests).unwrap();

    let root = fixture.unpack(&build("env.A = '1'"));
    assert_eq!(names(root.join("opt")), "added tool");
    assert_eq!(text(root.join("opt/tool")), "made");
    assert_eq!(attributes(&fixture.image("demo"), "/opt/tool"), "5:6 4755");
    assert_eq!(text(root.join("second")), "linked");
    assert_eq!([names(root.join("workspace")), names(fixture.path("outside"))], ["", ""]);

    build("env.A = '1'\nmachine.memory_mib = 512");
    assert_eq!(runs.get(), 1);
    build("env.A = '2'");
    assert_eq!(runs.get(), 2);
    fixture.store.rebuild_with(&recipe("env.A = '2'"), &Silent, &guests).unwrap();
    assert_eq!((runs.get(), fixture.count("tmp")), (3, 0));
}

#[test]
fn a_failed_step_or_a_build_without_guests_stores_nothing() {
    let fixture = Fixture::with_dir();
    let body = format!("{FROM_DIR}root.steps = [['false']]");
    fixture.assert_refused(&body, "root.steps need a VM");
    let guests = fake(|_, _| Err(io::Error::other("exit status 1")));
    let error =
        fixture.store.build_with(&fixture.recipe("demo", &body), &Silent, &guests).unwrap_err();
    assert_eq!(error.to_string(), "cannot run a step: exit status 1");
    assert_eq!(["tmp", "images", "disks"].map(|dir| fixture.count(dir)), [0; 3]);
    fixture.store.build_with(&fixture.recipe("demo", FROM_DIR), &Silent, &guests).unwrap();
}
