//! A language is data.

use oncevm_executor::Status;
use oncevm_image::{Recipe, Silent};
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "boots an image, and starts cold"]
fn the_manuals_perl_recipe_adds_a_language() {
    let manual = include_str!("../../../docs/languages.md");
    assert!(manual.contains(include_str!("../../../examples/perl.toml")));
    let recipe = Recipe::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/perl.toml"));
    let recipe = recipe.unwrap();
    // The rig has no network, so it keeps what `scripts/test` has stored.
    if store().find("perl").unwrap().is_none_or(|image| *image.recipe() != recipe) {
        store().build(&recipe, &Silent).unwrap();
    }

    assert_eq!(output(job("PL", "print 6 * 7")), "42");
    assert_eq!(EXECUTOR.language_of("a.pl".as_ref(), b"").unwrap().unwrap(), "perl");
    let function = manual.split("```perl\n").nth(1).unwrap().split("```").next().unwrap();
    let run = run_expecting(Status::Ok, job("perl", function).inputs(json!({"n": 21})));
    assert_eq!(run.result, Some(json!(42)));
}

#[test]
#[ignore = "boots an image"]
fn a_cached_file_that_is_missing_is_named() {
    let image = python_variant("test-cached", |machine| machine.cached.push("/no/such".into()));
    assert_refused(EXECUTOR.run(python("").image(image)), "cannot cache /no/such");
}
