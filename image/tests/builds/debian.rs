//! The real thing: these download from Debian's mirror.

use std::fs;

use oncevm_image::{Recipe, Silent};

use crate::support::Fixture;

#[test]
fn the_builtin_python_image_is_distinct_from_a_users_and_is_rebuilt_if_damaged() {
    let fixture = Fixture::new();
    let builtin = Recipe::builtin("python").unwrap();
    let find = || fixture.store.find("python").unwrap();
    fixture.store.build(&builtin, &Silent).unwrap();
    assert!(find().is_some_and(|image| image.is_builtin() && image.recipe() == &builtin));

    let mut changed = builtin.clone();
    changed.machine.vcpus = 2;
    fixture.store.build(&changed, &Silent).unwrap();
    assert!(!find().unwrap().is_builtin());

    let image = fixture.store.build(&builtin, &Silent).unwrap();
    fs::remove_file(image.root_disk()).unwrap();
    assert!(find().is_none());
}

#[test]
fn the_python_root_is_a_complete_system() {
    let mut recipe = Recipe::builtin("python").unwrap();
    let check = ["python", "-B", "-c", include_str!("check_python.py")];
    recipe.root.prepare.push(check.map(String::from).into());
    let fixture = Fixture::new();
    let image = fixture.store.build(&recipe, &Silent).unwrap_or_else(|error| panic!("{error}"));
    assert!(fixture.unpack(&image).join("etc/ld.so.cache").is_file());
}

#[test]
fn an_unknown_package_is_named() {
    let body = "root.packages = ['no-such-package']";
    Fixture::new().assert_refused(body, "no-such-package");
}
