//! `docker://` images and Dockerfiles, with a registry on loopback. Each test has a store of its own.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;

use oncevm_executor::{
    BuildStep, Cancel, Egress, Error, Executor, Grant, ImageBuild, Job, Machine, Quota, SandboxSpec,
};
use oncevm_test_support::containers::ContainerRegistry;
use oncevm_test_support::mock::{Mock, OneServer, reply};
use oncevm_test_support::tiny;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

struct Fixture {
    dir: TempDir,
    registry: ContainerRegistry,
}

impl Fixture {
    fn new() -> Fixture {
        let dir = TempDir::new().unwrap();
        tiny::store(&dir.path().join("store"));
        fs::create_dir(dir.path().join("context")).unwrap();
        let registry = ContainerRegistry::start(&dir.path().join("registry"));
        registry.publish(json!({}));
        Fixture { dir, registry }
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, text).map(|()| path).unwrap()
    }

    fn call_with(&self, arguments: &[&str], input: &str) -> Finished {
        let mut command = oncevm(arguments);
        command.current_dir(self.dir.path()).env("ONCEVM_HOME", "store").env("TOKEN", "sesame");
        finish(self.registry.serve_to(&mut command), input)
    }

    fn call(&self, line: &str) -> Finished {
        self.call_with(&Vec::from_iter(line.split(' ')), "")
    }

    /// Builds the image "app" in small VMs, without its snapshot.
    fn build(&self, text: &str, flags: &str) -> Finished {
        self.write("context/Dockerfile", text);
        let own =
            "--dockerfile context/Dockerfile --name app --no-snapshot --memory 128M --disk 32M";
        self.call(format!("image build {own} {flags}").trim())
    }
}

#[test]
fn a_dockerfile_is_checked_before_anything_is_downloaded() {
    let fixture = Fixture::new();
    fixture.write("context/a", "");
    fixture.write("context/Dockerfile.dockerignore", "Dockerfile*");
    fixture.build("FROM base:1\nCOPY . /\nRUN x", "--dry-run").assert(
        0,
        "FROM base:1\ncontext/Dockerfile, line 2: COPY . / (files: 1)\ncontext/Dockerfile, line 3: RUN x\n",
    );
    for (line, flags, cause) in [
        ("ADD https://host.test/a /", "", "Dockerfile, line 3: ADD: a URL or a git repository"),
        ("COPY b /", "", "line 3: COPY b /: the context has no \"b\""),
        ("RUN --mount=type=secret,id=s,required x", "", "it needs the secret \"s\""),
        ("", "--target other", "it has no stage \"other\""),
        ("", "--secret id=s,env=UNSET_VARIABLE", "which is not set"),
    ] {
        fixture.build(&format!("FROM base:1\nRUN x\n{line}"), flags).assert_refused(cause);
    }
    fixture.call("image build --name app other").assert_refused("--dockerfile");
    fixture.call("image build --egress host.test other").assert_refused("need --dockerfile");
    fixture.call("run --image docker://a//b -- x").assert_refused("is not [HOST[:PORT]/]NAME");
    assert_eq!(fixture.registry.pulls(), 0);
}

#[test]
fn a_download_is_kept_until_a_fresh_one_is_asked_for() {
    let fixture = Fixture::new();
    let pull =
        |flags: &str| fixture.call(&format!("image build --no-snapshot docker://{flags}")).stdout;
    let build = |flags| fixture.build("FROM base:1\nWORKDIR /new", flags).stdout;
    let first = [pull("base:1"), build("")];
    assert!(first[0].starts_with("docker-base-1-") && first[1].starts_with("app "), "{first:?}");

    fixture.registry.publish(json!({"Env": ["NEW=1"]}));
    assert_eq!([pull("docker.io/library/base:1"), build("--no-cache")], first);
    assert_eq!(fixture.registry.pulls(), 2);
    pull("base:1 --fresh");
    build("--pull");
    for name in ["docker://base:1", "app"] {
        assert_eq!(
            fixture.call(&format!("image inspect {name}")).json()["recipe"]["env"]["NEW"],
            "1"
        );
    }
    fixture.call("image build --no-snapshot --fresh app").assert_refused("with --dockerfile");
    fixture.call("image remove docker://base:1").assert(0, "");
    fixture
        .call("run --image docker://base:2 -- x")
        .assert_refused("cannot download docker.io/library/base:2");
}

#[test]
#[ignore = "boots an image"]
fn a_registrys_image_runs_as_its_configuration_says() {
    let fixture = Fixture::new();
    fixture.registry.publish(json!({
        "Env": ["WORD=hello"], "User": "app", "WorkingDir": "/app/made",
        "Entrypoint": ["sh", "-c"], "Cmd": ["echo $WORD $PWD $(id -u)"],
    }));
    let run = |rest: &str| fixture.call(format!("run --image docker://base:1 {rest}").trim());
    fixture.write("script.sh", "echo $0 $1 $WORD $PWD");
    fixture.write("script.py", "");
    run("").assert(0, "hello /app/made 7\n");
    run("-- sh -c pwd").assert(0, "/app/made\n");
    run("--cwd /etc -- sh -c pwd").assert(0, "/etc\n");
    run("--file script.sh -- sh -c pwd").assert(0, "/workspace\n");
    run("script.sh -- first").assert(0, "main.sh first hello /workspace\n");
    fixture.call("run docker://base:1 -c pwd").assert(0, "/workspace\n");
    run("script.py")
        .assert_refused("image docker://docker.io/library/base:1 does not run \"python\"");
    run("-c x --inputs 1").assert_refused("runs only scripts and commands");
    fixture
        .call_with(&["shell", "docker://base:1"], "echo $PWD $WORD")
        .assert(0, "/app/made hello\n");
    assert_eq!(fixture.registry.pulls(), 1);

    fixture.registry.publish(json!({"Cmd": ["bin/sh", "-c", "pwd"]}));
    fixture.call("run --image docker://other:1").assert(0, "/\n");
}

#[test]
#[ignore = "boots an image"]
fn commands_change_the_image_and_their_mounts_do_not() {
    let fixture = Fixture::new();
    fixture.write("context/input", "input\n");
    let text = r#"FROM base:1 AS first
ARG WORD=hello
RUN echo $WORD > /made; chown 70000:9 /made; chmod 4750 /made; ln /made /same; ln -s made /link; \
    rm -r /old/dir /bin/truncate; mkdir /old/dir; sleep 1000 &
RUN --mount=type=cache,target=/mounts/cache,uid=7 echo cached > /mounts/cache/file
USER app
WORKDIR /work
RUN --mount=type=cache,target=/mounts/cache,uid=7 --mount=source=input,target=/mounts/input \
    --mount=type=secret,id=s,uid=7 --mount=type=secret,id=s,env=SECRET \
    --mount=type=tmpfs,target=/mounts/tmp --mount=from=base:1,source=/old,target=/mounts/old,rw <<EOF
#!/bin/sh -e
cat /mounts/cache/file /mounts/input /mounts/old/dir/file /run/secrets/s > seen
echo " $SECRET $(id -G) $HOME" >> seen
: > /mounts/tmp/file
if true > /mounts/input; then exit 1; fi
echo shown > /dev/stdout
EOF
FROM first
COPY --from=first /work/seen /copied
CMD cat /copied; stat -c '%u:%g %a %h' /same; echo /mount* /run/s* /old/dir/* /bin/t* /link* $WORD
"#;
    let built = fixture.build(text, "--secret id=s,env=TOKEN");
    assert!(built.code == 0 && built.stderr.contains("\nshown\n"), "{built:?}");
    assert_eq!(built.stderr.matches("to make its snapshot...").count(), 1);
    let again = fixture.build(text, "");
    assert!(again.stdout == built.stdout && !again.stderr.contains("shown"), "{again:?}");

    fixture.call("image export app app.tar");
    fixture.call("image remove app").assert(0, "");
    fixture.call("image import app.tar").assert(0, &built.stdout);
    fixture.call("run --image app").assert(
        0,
        "cached\ninput\nold\nsesame sesame 8 9 /app\n70000:9 4750 2\n/mount* /run/s* /old/dir/* /bin/t* /link\n",
    );
}

#[test]
#[ignore = "boots an image"]
fn a_command_has_only_the_builds_egress_time_and_disk() {
    let (fixture, server) =
        (Fixture::new(), Mock::start(|_, stream| reply(stream, "200 OK", "body\n")));
    let get = format!(
        "bash -ec 'exec 3<>/dev/tcp/127.0.0.1/7879; printf \"GET {}/ HTTP/1.0\\r\\n\\r\\n\" >&3; cat <&3'",
        server.url()
    );
    let (text, granted) =
        (format!("FROM base:1\nRUN {get}"), format!("--egress {}", server.address));
    fixture.build(&text, "").assert_refused("The build has no grant");
    assert!(
        fixture.build(&text, "--egress other.test").stderr.contains("refused: no grant allows")
    );
    let offline = format!("FROM base:1\nRUN --network=none {get}");
    fixture.build(&offline, &granted).assert_refused("line 2: RUN --network=none bash");
    assert_eq!(server.requests().len(), 0);
    assert!(fixture.build(&text, &granted).stderr.contains("\nbody\n"));

    for (command, flags, cause) in [
        ("echo the last words; exit 3", "", "it exited with code 3\n  the last words"),
        ("[\"missing\"]", "", "cannot run missing"),
        ("sleep 1000", "--step-timeout 100ms", "the time limit of a step"),
        ("truncate -s 1G /sparse", "", "its changes are larger than its disk"),
    ] {
        fixture.build(&format!("FROM base:1\nRUN {command}"), flags).assert_refused(cause);
    }
}

#[test]
#[ignore = "boots an image"]
fn the_library_builds_from_steps_and_serves_the_result() {
    let fixture = Fixture::new();
    let base = ["image", "build", "--dockerfile", "-", "--name", "base", "--no-snapshot"];
    let built = fixture.call_with(&base, "FROM base:1");
    assert_eq!(built.code, 0, "{built:?}");
    let server = Mock::start(|_, stream| reply(stream, "200 OK", "body"));
    let builder = Executor::builder().store(fixture.dir.path().join("store"));
    let builder = builder.network(OneServer(server.address));
    let builder = builder.grant("site", Grant::egress(Egress::to(["site.test"]).unwrap()));
    let executor = builder.tenant("acme", Quota::new().images(["bash"])).start().unwrap();
    let file = fixture.write("context/it's $HOME", "copied\n");
    let build = |command: &str| {
        let steps = [
            BuildStep::workdir("/srv"),
            BuildStep::copy(["it's $HOME"], "file").as_user("app").context(file.with_file_name("")),
            BuildStep::env("PATH", "/srv:$PATH"),
            BuildStep::run(command).as_user("app"),
        ];
        ImageBuild::steps("app", "base", steps).machine(Machine::new().memory_mib(128).disk_mib(32))
    };
    for word in ["first", "second"] {
        executor.build_image(build(&format!("echo {word} $(id -u) >> file"))).unwrap();
        let run = executor.run(Job::command("app", ["cat", "file"])).unwrap();
        assert_eq!(run.stdout, format!("copied\n{word} 7\n"));
    }
    let sandbox = executor.sandbox(SandboxSpec::new("app").file("given", "")).unwrap();
    assert_eq!(sandbox.run(Job::new("bash", "echo ${PATH%%:*}")).unwrap().stdout, "/srv\n");
    assert_eq!(sandbox.run(Job::exec(["sh", "-c", "echo *"])).unwrap().stdout, "given\n");

    let direct = r#"bash -c 'exec 3<>/dev/tcp/site.test/80; printf "GET\r\n\r\n" >&3; cat <&3'"#;
    executor.build_image(build(direct).grants(["site"])).unwrap();
    assert_eq!(server.requests(), ["GET\r\n\r\n"]);

    let (cancel, (sender, output)) = (Cancel::new().unwrap(), mpsc::channel());
    let waiting = build("echo on; sleep 1000").cancel(&cancel);
    let waiting = waiting.on_output(move |bytes| {
        sender.send(bytes.to_vec()).unwrap();
        cancel.cancel();
    });
    assert!(matches!(executor.build_image(waiting), Err(Error::Cancelled)));
    assert_eq!(output.recv().unwrap(), b"on\n");
    for (build, cause) in [
        (
            build("exit 4"),
            "image app could not be built: step 4: RUN exit 4: it exited with code 4",
        ),
        (build("").tenant("acme"), "there is no image or language named \"base\""),
        (build("").grants(["web"]), "grants: there is none named \"web\""),
        (
            ImageBuild::steps("app", "docker://base:1", []),
            "not among those that allow_registry_images",
        ),
    ] {
        let error = executor.build_image(build).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
