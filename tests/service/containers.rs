//! Which `docker://` images a service downloads, and for whom.

use oncevm_test_support::containers::ContainerRegistry;
use oncevm_test_support::tiny;
use serde_json::json;

use crate::support::*;

#[test]
fn a_registrys_image_needs_the_operators_list_and_the_tenants() {
    let dir = tempfile::tempdir().unwrap();
    let store = tiny::store(&dir.path().join("store"));
    let registry = ContainerRegistry::start(&dir.path().join("registry"));
    let start = |config: &str| {
        Server::start(registry.serve_to(oncevm().env("ONCEVM_HOME", store.path())), config)
    };
    let run = |image: &str| json!({"image": format!("docker://{image}"), "args": ["id"]});
    start("").post(&[], &run("base:1")).assert_problem(
        400,
        "invalid_request",
        "allow_registry_images",
    );

    let ((free, as_free), (listed, as_listed)) = (tenant("free"), tenant("listed"));
    let allowed = "executor.allow_registry_images = ['base:*', 'team/*']";
    let server = start(&format!(
        "{allowed}\n{free}\n{listed}\nimages = ['docker://team/*', 'docker://other:1']"
    ));
    for (tenant, image, status, code) in [
        (&as_free, "other:1", 400, "invalid_request"),
        (&as_listed, "other:1", 400, "invalid_request"),
        (&as_listed, "base:1", 404, "unknown_image"),
    ] {
        server.post(&[tenant], &run(image)).assert_problem(status, code, "");
    }
    assert_eq!(registry.pulls(), 0);

    // The registry has no image yet, so these get as far as asking it, and boot nothing.
    for (tenant, image) in [(&as_free, "base:1"), (&as_listed, "team/app:1")] {
        wait_until(|| server.post(&[tenant], &run(image)).body.contains("could not be built"));
    }
    assert!(registry.pulls() >= 2);

    registry.publish(json!({}));
    let mut pull = oncevm();
    pull.args(["image", "build", "--no-snapshot", "docker://base:1", "docker://team/app:1"]);
    succeed(registry.serve_to(pull.env("ONCEVM_HOME", store.path())));
    let images = server.ask("GET /v1/images", &[&as_listed], "").body;
    assert!(images.contains("docker.io/team/app:1") && !images.contains("base"), "{images}");
}
