//! Reusing, finding and removing images.

use std::fs;

use oncevm_image::{Error, Silent, Store};
use serde_json::Value;

use crate::support::{Fixture, REBUILD_VARIABLE, succeed, text};

fn manifest(fixture: &Fixture) -> Value {
    serde_json::from_str(&text(fixture.store.path().join("images/demo.json"))).unwrap()
}

/// Gives a manifest the digest of what it now holds.
fn sign(manifest: &mut Value) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in [manifest["disk"]["digest"].as_str().unwrap(), &manifest["recipe"].to_string()] {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    manifest["digest"] = format!("blake3:{}", hasher.finalize()).into();
    hasher.finalize().to_string()
}

#[test]
fn a_manifest_from_before_a_field_existed_still_matches_its_digest() {
    let fixture = Fixture::new();
    fixture.build("demo", "");
    let mut older = manifest(&fixture);
    older.as_object_mut().unwrap().remove("built_ms").unwrap();
    older["recipe"]["machine"].as_object_mut().unwrap().remove("processes").unwrap();
    let hex = sign(&mut older);
    fs::write(fixture.store.path().join("images/demo.json"), older.to_string()).unwrap();
    assert!(fixture.image("demo").digest().ends_with(&hex));
}

#[test]
fn only_a_change_to_root_builds_another_disk() {
    let fixture = Fixture::new();
    let first = fixture.build("demo", "");
    assert_eq!(fixture.build("demo", "# a comment").digest(), first.digest());

    let resized = fixture.build("demo", "machine.vcpus = 2");
    assert_eq!((resized.root_disk(), fixture.downloads()), (first.root_disk(), 1));
    assert_ne!(resized.digest(), first.digest());

    let extended = fixture.build("demo", "root.directories = ['/data']");
    assert_ne!(extended.root_digest(), first.root_digest());
    assert_eq!((fixture.downloads(), fixture.count("disks")), (2, 1));
}

#[test]
fn the_digest_covers_the_runner() {
    let fixture = Fixture::new();
    let body = "language = { extensions = ['x'], command = ['x'], runner.file = 'runner.x' }";
    let digests = ["one", "two"].map(|source| {
        fixture.write("runner.x", source);
        let image = fixture.build("demo", body);
        assert_eq!(image.recipe().language.clone().unwrap().runner.unwrap().source, source);
        image.digest().to_owned()
    });
    assert_ne!(digests[0], digests[1]);
}

#[test]
fn a_rebuild_takes_new_packages_and_leaves_other_images_alone() {
    let fixture = Fixture::new();
    let (old, sibling) = (fixture.build("demo", ""), fixture.build("sibling", ""));
    let rebuild = || {
        succeed(fixture.builder(&[], "demo", "").env(REBUILD_VARIABLE, "1"));
        fixture.image("demo")
    };
    assert_eq!(rebuild().digest(), old.digest(), "the same packages give the same disk");

    crate::support::make_mirror(fixture.mirror(), "2");
    let new = rebuild();
    assert_ne!(new.root_digest(), old.root_digest());
    assert_eq!(fixture.build("sibling", "").digest(), sibling.digest());
    assert_eq!(fixture.build("newcomer", "").root_digest(), new.root_digest());
}

#[test]
fn images_are_found_by_name_digest_or_prefix_in_any_case() {
    let fixture = Fixture::new();
    let image = fixture.build("demo", "");
    let hex = image.digest().strip_prefix("blake3:").unwrap();
    for query in
        ["DEMO", image.digest(), &image.digest().to_uppercase(), &image.digest()[..12], &hex[..4]]
    {
        assert_eq!(fixture.store.find(query).unwrap().unwrap().name(), "demo", "{query}");
    }
    for query in ["", "dem", "blake3:", &hex[..3], "../images/demo", "a\0b", &"a".repeat(5000)] {
        assert!(fixture.store.find(query).unwrap().is_none(), "{query}");
    }

    let images = fixture.store.path().join("images");
    let mut twin = manifest(&fixture);
    twin["recipe"]["name"] = "twin".into();
    for attempt in 0.. {
        twin["recipe"]["description"] = format!("{attempt}").into();
        if sign(&mut twin).starts_with(&hex[..4]) {
            break;
        }
    }
    fs::write(images.join("twin.json"), twin.to_string()).unwrap();
    let message = fixture.store.find(&hex[..4]).unwrap_err().to_string();
    assert!(message.ends_with("several images: demo, twin"), "{message}");
}

#[test]
fn removing_an_image_frees_its_snapshots_and_an_unshared_disk() {
    let fixture = Fixture::new();
    let (one, two) = (fixture.build("one", ""), fixture.build("two", ""));
    let names: Vec<_> = fixture.store.list().unwrap().iter().map(|i| i.name().to_owned()).collect();
    assert_eq!(names, ["one", "two"]);
    let slots = [&one, &two].map(|image| fixture.store.snapshot(image, "key"));
    for slot in slots.iter() {
        slot.lock(&Silent).unwrap().publish().unwrap();
    }

    fixture.store.remove("ONE").unwrap();
    assert!(!slots[0].path().exists() && slots[1].path().exists() && two.root_disk().exists());
    fixture.store.remove(two.digest()).unwrap();
    assert_eq!(["images", "disks", "snapshots"].map(|dir| fixture.count(dir)), [0; 3]);
    assert!(matches!(fixture.store.remove("two"), Err(Error::Lookup { .. })));
}

#[test]
fn a_missing_or_short_disk_is_noticed_and_a_build_repairs_it() {
    let fixture = Fixture::new();
    let image = fixture.build("demo", "");
    let problem = || fixture.store.find("demo").unwrap_err().to_string();
    fs::remove_file(image.root_disk()).unwrap();
    assert!(problem().contains("is missing"));
    fs::write(image.root_disk(), "short").unwrap();
    assert!(problem().contains("has 5 bytes instead of"));
    assert!(fixture.store.list().unwrap().is_empty());

    fixture.build("demo", "");
    assert_eq!(image.root_disk().metadata().unwrap().len(), image.size_bytes());
}

#[test]
fn an_unreadable_manifest_is_explained_and_its_disk_is_spared() {
    let fixture = Fixture::new();
    let image = fixture.build("demo", "");
    fixture.build("other", "");
    let manifest = fixture.store.path().join("images/demo.json");
    let outside = fs::read_to_string(&manifest).unwrap().replace("blake3:", "../");
    for (text, cause) in [
        ("{\"format\": 2}", "has format 2"),
        ("{\"form", "is not a valid manifest"),
        (&outside, "malformed digest"),
    ] {
        fs::write(&manifest, text).unwrap();
        let message = fixture.store.find("demo").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    fixture.store.remove("other").unwrap();
    assert!(image.root_disk().exists());
    fixture.store.remove("demo").unwrap();
    assert!(!image.root_disk().exists());
}

#[test]
fn the_default_store_follows_the_environment() {
    let fixture = Fixture::new();
    let mut builder = fixture.builder(&[], "demo", "");
    builder.env("ONCEVM_HOME", "").env("HOME", fixture.path("home"));
    succeed(builder.env("XDG_DATA_HOME", fixture.path("data")));
    assert!(fixture.path("data/oncevm/images/demo.json").exists());
    succeed(builder.env("XDG_DATA_HOME", "relative"));
    assert!(fixture.path("home/.local/share/oncevm/images/demo.json").exists());
    let error = Store::open(fixture.path("demo.toml")).unwrap_err();
    assert!(error.to_string().ends_with("is not a directory"));
}
