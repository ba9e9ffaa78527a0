//! Builds from Dockerfiles, with a stand-in for the VMs: copies, the context, and the cache.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;

use oncevm_image::{
    BaseImage, BuildDefinition, BuildHost, BuildSource, Image, Silent, StepCommand,
};

use crate::support::{Fixture, age, attributes, names, succeed, text};
use crate::tars::{Tar, gzip};

/// A command's line is the name of the file that it makes, unless `layer` is set.
struct Host<'a> {
    fixture: &'a Fixture,
    layer: Option<Vec<u8>>,
    ran: Vec<String>,
}

impl BuildHost for Host<'_> {
    fn base(&mut self, name: &str) -> Result<BaseImage, String> {
        Ok(BaseImage::Stored(self.fixture.image(name).into()))
    }

    fn run(
        &mut self,
        command: &StepCommand,
        root: &mut File,
        inputs: &mut File,
    ) -> Result<(), String> {
        let line = command.arguments.last().unwrap();
        self.ran.push(line.clone());
        let mut seen = format!("{:?} {:?} {}", command.user, command.groups, command.env["HOME"]);
        for name in &command.kept_inputs {
            seen = names(self.fixture.unpack_disk(command.inputs_disk).join(name));
            inputs.write_all(&Tar::default().file(&format!("{name}/{line}"), "").finish()).unwrap();
        }
        let layer = self.layer.clone().unwrap_or_else(|| Tar::default().file(line, &seen).finish());
        root.write_all(&layer).map_err(|error| error.to_string())
    }

    fn is_cancelled(&self) -> bool {
        false
    }
}

fn definition(fixture: &Fixture, text: &str) -> BuildDefinition {
    fs::create_dir_all(fixture.path("context")).unwrap();
    let mut definition = BuildDefinition::default();
    (definition.name, definition.context) = ("app".into(), Some(fixture.path("context")));
    definition.source = BuildSource::Text(text.into());
    definition
}

/// Returns the image, and the commands that ran.
fn run(
    fixture: &Fixture,
    definition: &BuildDefinition,
    layer: Option<Tar>,
) -> Result<(Image, String), String> {
    let mut host = Host { fixture, layer: layer.map(Tar::finish), ran: Vec::new() };
    let image = fixture.store.build_layers(definition, &mut host, &Silent);
    assert_eq!(fixture.count("tmp"), 0);
    Ok((image.map_err(|error| error.to_string())?, host.ran.join(" ")))
}

fn build(fixture: &Fixture, text: &str) -> Image {
    run(fixture, &definition(fixture, text), None).unwrap().0
}

#[track_caller]
fn assert_refused(fixture: &Fixture, text: &str, cause: &str) {
    let error = run(fixture, &definition(fixture, text), None).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

/// Each file and link below `dir` of an image, in order.
fn listing(fixture: &Fixture, image: &Image, dir: &str) -> String {
    let script = "find . ! -type d | cut -c3- | LC_ALL=C sort | xargs";
    let dir = fixture.unpack(image).join(dir);
    succeed(Command::new("sh").args(["-c", script]).current_dir(dir)).trim().into()
}

fn with_files(paths: &str) -> Fixture {
    let fixture = Fixture::new();
    for path in paths.split(' ') {
        fixture.write(&format!("context/{path}"), path);
    }
    fixture
}

#[test]
fn copies_put_files_where_docker_would() {
    let fixture = with_files("a.txt b.txt c.md .wh.a.txt src/x.c src/sub/y.c src/sub/z.h");
    let image = build(
        &fixture,
        "FROM scratch\nWORKDIR /o\nCOPY a.txt renamed\nCOPY *.txt none* glob/\nCOPY src contents\n\
         COPY /../c.md contents\nCOPY --parents src/./**/*.c c.md parents/\n\
         COPY --link --exclude=**/*.c --exclude=a.* src [ab].txt rest\nCOPY <<text .\nEOF\ntext\n",
    );
    assert_eq!(
        listing(&fixture, &image, "o"),
        "contents/c.md contents/sub/y.c contents/sub/z.h contents/x.c glob/.wh.a.txt glob/a.txt \
         glob/b.txt parents/c.md parents/sub/y.c parents/x.c renamed rest/b.txt rest/sub/z.h text"
    );
    for (line, cause) in [
        ("COPY *.txt /one", "must end with a slash"),
        ("COPY target/*.jar /app.jar", "the context has no \"target\""),
        ("COPY a.txt /sub\nCOPY src /", "a directory cannot replace a file"),
        ("WORKDIR /x.c\nCOPY src /", "a file cannot replace a directory"),
        ("COPY a.txt /f\nWORKDIR /f/g", "\"/f\" is not a directory"),
        ("COPY --chown=ghost a.txt /", "/etc/passwd lacks \"ghost\""),
        ("COPY missing /", "Dockerfile, line 2: COPY missing /: the context has no \"missing\""),
    ] {
        assert_refused(&fixture, &format!("FROM scratch\n{line}"), cause);
    }
}

#[test]
fn owners_and_modes_follow_the_flags_and_survive_stages_and_the_store() {
    let fixture = with_files("dir/file");
    fixture.write("context/etc/passwd", "app:x:70000:7::/home/app:/bin/sh\n");
    fixture.write("context/etc/group", "staff:x:50:other,app\n");
    fixture.write("context/dir/long", "0123456789".repeat(1000));
    symlink("file", fixture.path("context/dir/link")).unwrap();
    let image = build(
        &fixture,
        "FROM scratch AS first\nCOPY etc /etc\nCOPY --chown=app --chmod=4750 dir /new/a\nWORKDIR /tmp\n\
         FROM first\nCOPY --from=first /new /kept\nCOPY --chown=5 --chmod=a=r dir/file /tmp/\n\
         USER app\nWORKDIR /own\nRUN ids",
    );
    let mut copy = definition(&fixture, "FROM app");
    copy.name = "copy".into();
    for image in [image, run(&fixture, &copy, None).unwrap().0] {
        let paths = ["/new", "/new/a/file", "/kept", "/kept/a/file", "/tmp/file", "/own"];
        let expected =
            ["70000:7 4750", "70000:7 4750", "0:0 755", "70000:7 4750", "5:5 444", "70000:7 755"];
        assert_eq!(paths.map(|path| attributes(&image, path)), expected);
        let root = fixture.unpack(&image);
        assert_eq!(text(root.join("ids")), "[70000, 7] [7, 50] /home/app");
        assert_eq!(text(root.join("kept/a/link")), "dir/file");
        assert_eq!(text(root.join("kept/a/long")), "0123456789".repeat(1000));
        assert_eq!(image.recipe().machine.user, Some([70000, 7]));
    }
}

#[test]
fn the_account_that_was_added_to_a_base_is_not_in_a_build() {
    let fixture = Fixture::new();
    build(&fixture, "FROM scratch");
    let image = build(&fixture, "FROM app AS base\nFROM scratch\nCOPY --from=base /etc /seen");
    let root = fixture.unpack(&image);
    assert_eq!(text(root.join("seen/passwd")), "root:x:0:0:root:/root:/bin/sh\n");
    assert_eq!(text(root.join("seen/group")), "root:x:0:\n");
}

#[test]
fn a_volume_is_a_directory() {
    let fixture = Fixture::new();
    let image = build(&fixture, "FROM scratch\nVOLUME /data/base");
    assert!(fixture.unpack(&image).join("data/base").is_dir());
}

#[test]
fn add_unpacks_what_is_a_tar_file_whatever_its_name() {
    let fixture = with_files("fake.tar");
    let tar = Tar::default().owner(3, 4).file("tmp/in", "x").hard_link("same", "tmp/in").finish();
    fixture.write("context/plain", &tar);
    fixture.write("context/zipped.bin", gzip(&tar));
    fixture.write("context/text.gz", gzip(b"no tar"));
    fixture.write("context/escape.tar", Tar::default().file("../../out", "").finish());
    let image = build(
        &fixture,
        "FROM scratch\nCOPY --chmod=777 fake.tar /o/a/tmp/\nADD plain fake.tar text.gz /o/a/\n\
         ADD --chown=9 zipped.bin /o/b\nCOPY plain /o/",
    );
    assert_eq!(
        listing(&fixture, &image, "o"),
        "a/fake.tar a/same a/text.gz a/tmp/fake.tar a/tmp/in b/same b/tmp/in plain"
    );
    let paths = ["/o/a/same", "/o/a/tmp", "/o/b/same"];
    assert_eq!(paths.map(|path| attributes(&image, path)), ["3:4 644", "0:0 777", "9:9 644"]);
    assert_refused(&fixture, "FROM scratch\nADD escape.tar /", "has \"..\" in it");
}

#[test]
fn neither_a_link_nor_an_ignored_file_gets_out_of_the_context() {
    let fixture = with_files("kept .env logs/a logs/keep/b deep/x.log inside/file");
    let secret = fixture.write("outside/secret", "secret");
    fixture.write("context/.dockerignore", "\u{feff}.*\r\nlogs\r\n!logs/keep\r\n**/*.log\r\n");
    for (link, target) in [
        ("absolute", secret.parent().unwrap()),
        ("relative", "../outside".as_ref()),
        ("hidden", ".env".as_ref()),
        ("rooted", "/../inside".as_ref()),
    ] {
        symlink(target, fixture.path("context").join(link)).unwrap();
    }
    let image = build(&fixture, "FROM scratch\nCOPY . /o/\nCOPY rooted */secret h*n /o/via/");
    assert_eq!(
        listing(&fixture, &image, "o"),
        "absolute hidden inside/file kept logs/keep/b relative rooted via/file"
    );
    for (line, cause) in [
        ("COPY absolute/secret /", "the context has no"),
        ("COPY ../outside/secret /", "the context has no"),
        ("COPY relative /", "is a link to no file of the context"),
        ("RUN --mount=source=relative/secret,target=/s x", "the context has no"),
        ("COPY hidden /", "excluded by .dockerignore"),
        ("COPY logs/a /", "excluded by .dockerignore"),
    ] {
        assert_refused(&fixture, &format!("FROM scratch\n{line}"), cause);
    }
}

#[test]
fn a_hostile_layer_stays_in_its_tree_and_a_refused_one_is_not_cached() {
    let (fixture, text) = (with_files("file"), "FROM scratch\nRUN x\nCOPY file /link/");
    let outside = fixture.write("outside/secret", "secret").with_file_name("");
    let dots = Tar::default().file("../../../outside/new", "");
    let error = run(&fixture, &definition(&fixture, text), Some(dots)).unwrap_err();
    assert!(error.contains("line 2: RUN x") && error.contains("\"..\""), "{error}");

    let link = || Tar::default().symlink("link", outside.to_str().unwrap());
    let layer = link().file("link/new", "").file("link/.wh.secret", "");
    assert_eq!(run(&fixture, &definition(&fixture, text), Some(layer)).unwrap().1, "x");
    let reading =
        definition(&fixture, "FROM scratch\nRUN y\nFROM scratch\nCOPY --from=0 /link/secret /");
    let error = run(&fixture, &reading, Some(link())).unwrap_err();
    assert!(error.contains("that stage or image has no"), "{error}");
    assert_eq!(names(outside), "secret");
}

#[test]
fn a_small_layer_cannot_fill_the_hosts_disk() {
    let fixture = Fixture::new();
    let script = "truncate -s 8M holes && tar --format=gnu --sparse -cf layer holes";
    succeed(Command::new("sh").args(["-c", script]).current_dir(fixture.path("")));
    let layer = Some(fs::read(fixture.path("layer")).unwrap());
    let mut host = Host { fixture: &fixture, layer, ran: Vec::new() };
    let definition = definition(&fixture, "FROM scratch\nRUN x");
    let error = fixture.store.build_layers(&definition, &mut host, &Silent).unwrap_err();
    assert!(error.to_string().contains("it is a sparse file"), "{error}");
}

#[test]
fn a_step_runs_again_only_when_what_it_sees_has_changed() {
    let fixture = with_files("first second unused");
    let mut definition = definition(
        &fixture,
        "FROM scratch\nRUN --network=none a\nCOPY first /\nRUN --mount=type=secret,id=s b\nARG X\n\
         RUN --mount=source=second,target=/m c",
    );
    let ran = |definition: &BuildDefinition| run(&fixture, definition, None).unwrap().1;
    assert_eq!(ran(&definition), "a b c");
    let digest = fixture.image("app").digest().to_owned();
    fixture.write("context/unused", "changed");
    age(&fixture.path("context/first"), 3);
    definition.secrets.insert("s".into(), "changed".into());
    assert_eq!((&*ran(&definition), fixture.image("app").digest()), ("", &*digest));

    fixture.write("context/second", "changed");
    assert_eq!(ran(&definition), "c");
    definition.arguments.insert("X".into(), "1".into());
    assert_eq!(ran(&definition), "c");
    fixture.write("context/first", "changed");
    assert_eq!(ran(&definition), "b c");
    definition.network_key = "more".into();
    assert_eq!(ran(&definition), "b c");
    definition.cache_owner = "another tenant".into();
    assert_eq!(ran(&definition), "a b c");

    for entry in fs::read_dir(fixture.store.path().join("builds")).unwrap() {
        fs::write(entry.unwrap().path().join("files.tar"), Tar::default().finish()).unwrap();
    }
    assert_eq!(ran(&definition), "a b c", "damaged layers are made again");
    assert_eq!(fixture.store.prune(Duration::from_secs(3600)).unwrap(), []);
    assert!(fixture.store.prune(Duration::ZERO).unwrap().iter().all(|it| it.kind == "build"));
    assert_eq!((fixture.count("builds"), &*ran(&definition)), (0, "a b c"));
    definition.ignores_cache = true;
    assert_eq!(ran(&definition), "a b c");
}

#[test]
fn a_cache_mount_lasts_from_build_to_build_for_its_owner() {
    let fixture = Fixture::new();
    let seen_by = |command: &str, owner: &str| {
        let text = format!("FROM scratch\nRUN --mount=type=cache,target=/cache {command}");
        let mut definition = definition(&fixture, &text);
        definition.cache_owner = owner.into();
        let root = fixture.unpack(&run(&fixture, &definition, None).unwrap().0);
        assert!(!root.join("cache").exists());
        self::text(root.join(command))
    };
    let seen =
        [("a", ""), ("b", ""), ("c", "other"), ("d", "")].map(|(it, owner)| seen_by(it, owner));
    assert_eq!(seen, ["", "a", "", "a b"]);
}
