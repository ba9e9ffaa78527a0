//! Root disks and the store, with the real mkfs.erofs and real namespaces. Only `debian` and
//! `roots` download from Debian.

mod archives;
mod catalog;
mod conda;
mod contents;
mod debian;
mod dirs;
mod dockerfiles;
mod failures;
mod layouts;
mod mirror;
mod oci;
mod prune;
mod roots;
mod skopeo;
mod snapshots;
mod steps;
mod support;
mod tars;
mod volumes;

use support::Fixture;

/// This is also the entry point of the child processes that other tests start.
#[test]
fn a_recipe_file_becomes_a_stored_image() {
    support::act_as_builder_if_asked();
    let fixture = Fixture::new();
    let image = fixture.build("demo", "[env]\nA = 'b'");

    assert_eq!(image.recipe(), &fixture.recipe("demo", "[env]\nA = 'b'"));
    assert!(!image.is_builtin());
    let bytes = std::fs::read(image.root_disk()).unwrap();
    assert_eq!(image.root_digest(), format!("blake3:{}", blake3::hash(&bytes)));
    assert_eq!(image.size_bytes(), bytes.len() as u64);
    assert_eq!(fixture.count("tmp"), 0);
}
