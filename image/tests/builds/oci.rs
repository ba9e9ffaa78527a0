//! Roots from OCI layouts and from what `docker save` writes.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use serde_json::{Value, json};
use tar::EntryType;

use crate::layouts::{Layout, config, for_platform, sha256};
use crate::support::{Fixture, attributes, mode, names, succeed, text};
use crate::tars::{Tar, gzip};

const FROM_OCI: &str = "root.from.oci = 'layout'\n";

fn fixture_and_layout() -> (Fixture, Layout) {
    let fixture = Fixture::new();
    let layout = Layout(fixture.path("layout"));
    (fixture, layout)
}

/// An image that holds `/which`.
fn marked(layout: &Layout, architecture: &str, mark: &str) -> Value {
    let layers = [Tar::default().file("which", mark).finish()];
    layout.image(&config(architecture, &layers, Value::Null), &layers)
}

fn mark(fixture: &Fixture, body: &str) -> String {
    text(fixture.unpack(&fixture.build_here(body)).join("which"))
}

#[test]
fn layers_replace_and_hide_what_is_below_them() {
    let lower = Tar::default()
        .file("a/gone", "")
        .file("a/gone-tree/x", "")
        .file("a/renewed", "old")
        .file("a/to-directory", "")
        .file("a/to-file/x", "")
        .file("opaque/old", "")
        .file("opaque/sub/old", "")
        .file("to-link/spared", "")
        .file("target/spared", "")
        .file("links/first", "shared")
        .hard_link("links/second", "links/first");
    let upper = Tar::default()
        .dir("a", 0o750)
        .file("a/.wh.gone", "")
        .file("a/.wh.gone-tree", "")
        .file("a/.wh.never-there", "")
        .file("a/renewed", "new")
        .file("a/.wh.renewed", "")
        .dir("a/to-directory", 0o755)
        .file("a/to-file", "file")
        .file("opaque/sub/early", "")
        .file("opaque/.wh..wh..opq", "")
        .file("opaque/late", "")
        .symlink("to-link", "target")
        .file("to-link/.wh.spared", "")
        .hard_link("links/third", "links/second")
        .file("links/first", "alone");
    let (fixture, layout) = fixture_and_layout();
    layout.publish_one(&[lower.finish(), upper.finish()], Value::Null);
    let root = fixture.unpack(&fixture.build_here(FROM_OCI));

    let listed = ["a", "opaque", "opaque/sub", "target"].map(|name| names(root.join(name)));
    assert_eq!(listed, ["renewed to-directory to-file", "late sub", "early", "spared"]);
    let files = ["a/renewed", "a/to-file", "links/first", "links/second", "links/third"];
    assert_eq!(files.map(|it| text(root.join(it))), ["new", "file", "alone", "shared", "shared"]);
    assert!(root.join("a/to-directory").is_dir());
    assert_eq!(mode(root.join("a")), 0o750);

    for name in ["a/.wh...", "a/.wh..", "a/.wh."] {
        layout.publish_one(&[Tar::default().file("a/b", "").file(name, "").finish()], Value::Null);
        fixture.assert_refused(FROM_OCI, "a whiteout that names no file");
    }
}

#[test]
fn the_config_gives_variables_and_a_user_unless_the_recipe_does() {
    let layers = [Tar::default()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:501:20::/srv/app:/bin/sh\n")
        .file("etc/group", "staff:x:20:\nlogs:x:30:other,app\n")
        .owner(501, 20)
        .dir("srv/app", 0o700)
        .entry(EntryType::Regular, "srv/app/key", 0o400, "", "")
        .owner(0, 30)
        .dir("logs", 0o770)
        .owner(9, 9)
        .dir("private", 0o700)
        .finish()];
    let (fixture, layout) = fixture_and_layout();
    let env = ["PATH=/opt/bin", "A=first", "A=b=c", "node.name=x"];
    layout.publish_one(&layers, json!({"User": "app", "Env": env}));
    let image = fixture.build_here(FROM_OCI);
    assert_eq!(image.recipe().machine.user, Some([501, 20]));
    assert_eq!(
        json!(image.recipe().env),
        json!({
            "A": "b=c", "HOME": "/srv/app", "LOGNAME": "app", "PATH": "/opt/bin", "USER": "app",
            "node.name": "x",
        })
    );
    let found = ["/srv/app", "/srv/app/key", "/logs", "/private"].map(|it| attributes(&image, it));
    assert_eq!(found, ["501:20 700", "501:20 400", "0:30 770", "9:9 700"]);
    assert_eq!(fixture.image("demo").recipe(), image.recipe());

    // These share the disk, and still inherit.
    let inode = image.root_disk().metadata().unwrap().ino();
    let own = fixture.build_here(&format!("{FROM_OCI}env.A = 'own'"));
    assert_eq!([&own.recipe().env["A"], &own.recipe().env["PATH"]], ["own", "/opt/bin"]);
    assert_eq!(fixture.build_here(FROM_OCI).digest(), image.digest());
    assert_eq!(own.root_disk().metadata().unwrap().ino(), inode);

    for (user, ids) in [
        ("", None),
        ("root", Some([0, 0])),
        ("501", Some([501, 20])),
        ("app:logs", Some([501, 30])),
        ("77", Some([77, 0])),
        ("77:88", Some([77, 88])),
    ] {
        layout.publish_one(&layers, json!({"User": user, "Env": null}));
        assert_eq!(fixture.build_here(FROM_OCI).recipe().machine.user, ids, "{user}");
    }
    for (execution, cause) in [
        (json!({"Env": ["bare"]}), "not NAME=value"),
        (json!({"User": "app:ghosts"}), r#"/etc/group lacks "ghosts""#),
        (json!({"User": "ghost"}), r#"/etc/passwd lacks "ghost""#),
    ] {
        layout.publish_one(&layers, execution);
        fixture.assert_refused(FROM_OCI, cause);
    }
    let image = fixture.build_here(&format!("{FROM_OCI}machine.user = [9, 9]"));
    assert_eq!(image.recipe().machine.user, Some([9, 9]));
}

#[test]
fn owners_follow_their_files_through_layers_links_and_large_directories() {
    let (fixture, layout) = fixture_and_layout();
    for id in [7, 100_000] {
        let name = |number| format!("many/{number:0>60}");
        let first =
            (0..200).fold(Tar::default(), |tar, it| tar.owner(id + it, 1).file(&name(it), ""));
        let first = first.owner(id, 2).file("replaced", "").dir("gone", 0o700).symlink("link", "x");
        let second = Tar::default().file("replaced", "").file(".wh.gone", "");
        let third = Tar::default().file("gone/new", "").hard_link("again", &name(5));
        layout.publish_one(&[first, second, third].map(Tar::finish), Value::Null);
        let image = fixture.build_here(FROM_OCI);
        for number in [0, 55, 56, 57, 199] {
            let found = attributes(&image, &format!("/{}", name(number)));
            assert_eq!(found, format!("{}:1 644", id + number));
        }
        assert_eq!(["/replaced", "/gone"].map(|it| attributes(&image, it)), ["0:0 644", "0:0 755"]);
        assert_eq!(attributes(&image, "/again"), format!("{}:1 644", id + 5));
        assert_eq!(attributes(&image, "/link"), format!("{id}:2 777"));
    }
    layout.publish_one(
        &[Tar::default().owner(u32::MAX.into(), 0).file("a", "").finish()],
        Value::Null,
    );
    fixture.assert_refused(FROM_OCI, "out of range");
}

#[test]
fn the_image_for_this_platform_and_tag_is_chosen() {
    let (fixture, layout) = fixture_and_layout();
    let arm = marked(&layout, "arm64", "arm");
    let nested = layout.index(&[
        json!({"mediaType": "text/plain", "digest": "md5:00", "size": 1}),
        for_platform(arm.clone(), "arm64", "v8"),
        for_platform(marked(&layout, "amd64", "newer"), "amd64", "v3"),
        for_platform(marked(&layout, "amd64", "plain"), "amd64", ""),
    ]);
    layout.publish(std::slice::from_ref(&nested));
    assert_eq!(mark(&fixture, FROM_OCI), "plain");

    let tagged = |mut descriptor: Value, tag: &str| {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        descriptor
    };
    let two = marked(&layout, "amd64", "second");
    layout.publish(&[tagged(nested, "one"), tagged(two, "two"), tagged(arm, "arm")]);
    let with_tag = |tag| format!("{FROM_OCI}root.from.tag = '{tag}'");
    assert_eq!(mark(&fixture, &with_tag("two")), "second");
    fixture.assert_refused(FROM_OCI, r#"set root.from.tag to one of {"arm", "one", "two"}"#);
    fixture.assert_refused(&with_tag("three"), r#"has the tag "three""#);
    fixture
        .assert_refused(&with_tag("arm"), r#"no image for linux/amd64, only for {"linux/arm64"}"#);

    let bomb = (0..20).fold(layout.index(&[]), |inner, _| layout.index(&[inner.clone(), inner]));
    layout.publish(&[bomb]);
    fixture.assert_refused(FROM_OCI, "over 64 manifests");
}

#[test]
fn every_blob_is_checked() {
    let (fixture, layout) = fixture_and_layout();
    let layers = [Tar::default().file("a", "1").finish()];
    layout.publish_one(&layers, Value::Null);
    for blob in fs::read_dir(layout.0.join("blobs/sha256")).unwrap() {
        let path = blob.unwrap().path();
        let good = fs::read(&path).unwrap();
        fs::write(&path, [&[good[0] ^ 1], &good[1..]].concat()).unwrap();
        fixture.assert_refused(FROM_OCI, "does not match the digest sha256:");
        fs::write(&path, &good[1..]).unwrap();
        fixture.assert_refused(FROM_OCI, "bytes instead of");
        fs::remove_file(&path).unwrap();
        fixture.write("outside", &good);
        symlink(fixture.path("outside"), &path).unwrap();
        fixture.assert_refused(FROM_OCI, "is missing or is not a file");
        fs::rename(fixture.path("outside"), path).unwrap();
    }

    let others = [Tar::default().file("a", "2").finish()];
    let mut image = layout.image(&config("amd64", &layers, Value::Null), &others);
    layout.publish(std::slice::from_ref(&image));
    fixture.assert_refused(FROM_OCI, "layer 1: it does not match the digest");
    layout.publish(&[layout.image(&config("amd64", &[], Value::Null), &others)]);
    fixture.assert_refused(FROM_OCI, "does not describe its 1 layers");
    image["digest"] = "sha256:../../../outside".into();
    layout.publish(&[image]);
    fixture.assert_refused(FROM_OCI, "is not a SHA-256 or SHA-512 digest");
    fixture.assert_refused("root.from.oci = 'bin'", "it has no index.json or manifest.json");
}

#[test]
fn archives_of_an_image_give_the_disk_that_its_layout_gives() {
    let (fixture, layout) = fixture_and_layout();
    let repeated = Tar::default().file("a", "").file("b", "").finish();
    let layers = [repeated.clone(), repeated, Tar::default().file(".wh.a", "").finish()];
    layout.publish_one(&layers, json!({"Env": ["A=b"]}));
    let expected = fixture.build_here(FROM_OCI);
    let assert_same = |file: &str| {
        let image = fixture.build_here(&format!("root.from.oci = '{file}'"));
        assert_eq!(image.root_digest(), expected.root_digest(), "{file}");
        assert_eq!(image.recipe().env["A"], "b");
    };

    // skopeo writes these, as an independent implementation of the two formats.
    for target in ["docker-archive:docker.tar:demo:latest", "oci-archive:oci.tar"] {
        let copy = ["--insecure-policy", "copy", "--quiet", "oci:layout", target];
        succeed(Command::new("skopeo").args(copy).current_dir(fixture.path("")));
    }
    assert_same("oci.tar");
    assert_same("docker.tar");
    fixture.write("docker.tgz", gzip(&fs::read(fixture.path("docker.tar")).unwrap()));
    assert_same("docker.tgz");

    // Docker itself stores a repeated layer as a link.
    let config = config("amd64", &layers, json!({"Env": ["A=b"]})).to_string();
    let name = format!("{}.json", &sha256(config.as_bytes())[7..]);
    let save = |config: &str| {
        let paths = ["1/layer.tar", "2/layer.tar", "3/layer.tar"];
        let manifest = json!([{"Config": name, "RepoTags": null, "Layers": paths}]);
        let tar = Tar::default()
            .file(paths[0], str::from_utf8(&layers[0]).unwrap())
            .symlink(paths[1], "../1/layer.tar")
            .file(paths[2], str::from_utf8(&layers[2]).unwrap())
            .file(&name, config)
            .file("manifest.json", &manifest.to_string());
        fixture.write("saved.tar", tar.finish());
    };
    save(&config);
    assert_same("saved.tar");
    save(&config.replace("A=b", "A=c"));
    fixture.assert_refused("root.from.oci = 'saved.tar'", "its config: it does not match");
}

#[test]
fn an_image_saved_with_attestations_or_two_tags_is_one_image() {
    let (fixture, layout) = fixture_and_layout();
    let annotated = |mut descriptor: Value, key: &str, value: &str| {
        descriptor["annotations"] = json!({key: value});
        descriptor
    };
    let image = marked(&layout, "amd64", "wanted");
    let [first, second] = ["app:1", "app:latest"]
        .map(|tag| annotated(image.clone(), "io.containerd.image.name", tag));
    let subject = image["digest"].as_str().unwrap();
    let attestation = annotated(
        marked(&layout, "unknown", "provenance"),
        "io.containerd.manifest.subject",
        subject,
    );
    layout.publish(&[first, attestation, second]);
    assert_eq!(mark(&fixture, FROM_OCI), "wanted");
}

#[test]
fn pythons_bytecode_stays_valid_if_it_was_and_stale_if_it_was_not() {
    let (fixture, layout) = fixture_and_layout();
    let script = "cd lib; echo 'N = 1' | tee fresh.py >stale.py; touch -d 2020-02-02 *.py
        python3 -m compileall -q --invalidation-mode timestamp .; echo 'N = 2' >stale.py
        chmod a-w __pycache__/*; tar -cf ../layer.tar .";
    fixture.write("lib/empty", "");
    succeed(Command::new("sh").args(["-ec", script]).current_dir(fixture.path("")));
    layout.publish_one(&[fs::read(fixture.path("layer.tar")).unwrap()], Value::Null);
    let root = fixture.unpack(&fixture.build_here(FROM_OCI));
    let import =
        "python3 -B -v -c 'import fresh, stale' 2>&1 | grep -Eo 'matches .*(fresh|stale).py'";
    let valid = succeed(Command::new("sh").args(["-c", import]).current_dir(root));
    assert!(valid.contains("fresh.py") && !valid.contains("stale.py"), "{valid}");
}
