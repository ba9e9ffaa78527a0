//! Recipes and images as a release has stored them. `tests/golden/README.md` has the rule.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use oncevm_image::{Recipe, Store};

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden").join(name)
}

#[test]
fn a_recipe_with_every_field_keeps_its_stored_form() {
    let recipe = Recipe::from_file(golden("recipe.toml")).unwrap();
    let stored = fs::read_to_string(golden("recipe.json")).unwrap();
    let written = serde_json::to_string_pretty(&recipe).unwrap();
    assert!(written == stored.trim_end(), "it is now:\n{written}");
    assert_eq!(serde_json::from_str::<Recipe>(&stored).unwrap(), recipe);
}

#[test]
fn a_stored_image_opens_whole_under_its_digest() {
    let dir = tempfile::tempdir().unwrap();
    let copied = Command::new("cp").arg("-r").arg(golden("store")).arg(dir.path()).status();
    assert!(copied.unwrap().success());
    let image = Store::open(dir.path().join("store")).unwrap().find("golden").unwrap().unwrap();
    image.verify().unwrap();
    let manifest = fs::read(golden("store/images/golden.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    assert_eq!(manifest["digest"], image.digest());
    assert_eq!(manifest["recipe"], serde_json::json!(image.recipe()));
}
