use super::*;
use crate::Container;

/// Every image has `BASE=b` and a `CMD`. The one named `triggers` also has an `ONBUILD`.
fn planned(file: &Dockerfile, target: Option<&str>) -> Result<Vec<Stage>, Problem> {
    let mut images = |name: &str| {
        Ok(Container {
            env: [("BASE".into(), "b".into())].into(),
            cmd: vec!["inherited".into()],
            on_build: Vec::from_iter((name == "triggers").then(|| "RUN from-base".into())),
            ..Container::default()
        })
    };
    let arguments = [("GIVEN".into(), "given".into())].into();
    plan(file, target, &arguments, None)?;
    plan(file, target, &arguments, Some(&mut images))
}

fn stages(text: &str) -> Vec<Stage> {
    planned(&Dockerfile::parse(&decode(text.as_bytes()).unwrap()).unwrap(), None).unwrap()
}

fn last(text: &str) -> Stage {
    stages(text).pop().unwrap()
}

fn runs(stage: &Stage) -> Vec<&Run> {
    let actions = stage.steps.iter().map(|step| &step.action);
    actions.filter_map(|it| if let Action::Run(run) = it { Some(run) } else { None }).collect()
}

fn commands(text: &str) -> Vec<String> {
    runs(&last(text)).iter().map(|run| run.arguments.join("|")).collect()
}

#[test]
fn lines_are_joined_past_comments_however_the_file_was_saved() {
    let text = "# syntax=docker/dockerfile:1\n\n  from a\nRUN one \\  \n  # gone\n\n  two # kept\n\
                run [\"x\", \"$A\"]\nRUN ['not', 'json']\nSHELL [\"bash\", \"-ec\"]\nRUN a\\\\\n";
    let expected =
        ["/bin/sh|-c|one   two # kept", "x|$A", "/bin/sh|-c|['not', 'json']", "bash|-ec|a\\\\"];
    assert_eq!(commands(text), expected);
    assert_eq!(commands(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), expected);
    assert_eq!(commands("# Escape = `\nFROM a\nRUN c:\\ `\nd"), ["/bin/sh|-c|c:\\ d"]);
    assert_eq!(commands("# comment\n# escape=`\nFROM a\nRUN c`"), ["/bin/sh|-c|c`"]);
}

#[test]
fn a_heredoc_is_a_script_a_command_or_a_file() {
    let text = "FROM a\nRUN <<-A\n\t# $BASE \\\n\tA\nRUN cat <<A >x && cat << 'B'\n1\nA\n2\nB\n\
                RUN echo '<<A' $((1<<2)) <<<word\nRUN <<A\n#!/bin/perl\nA\n\
                COPY <<one <<\"two\" /d/\n'$BASE' \\$X\none\n$BASE\ntwo\n";
    let expected = [
        "/bin/sh|-c|# $BASE \\\n",
        "/bin/sh|-c|cat <<A >x && cat << 'B'\n1\nA\n2\nB",
        "/bin/sh|-c|echo '<<A' $((1<<2)) <<<word",
        "/dev/pipes/script",
    ];
    assert_eq!(commands(text), expected);
    let Action::Copy(copy) = &last(text).steps[4].action else { panic!() };
    assert_eq!(copy.texts, [("one".into(), "'b' $X\n".into()), ("two".into(), "$BASE\n".into())]);
}

#[test]
fn arguments_have_their_scopes_and_stay_out_of_the_image() {
    let all = stages(
        "ARG TAG=1 GIVEN=default HIDDEN=h\nARG IMAGE=a:$TAG\n\
         FROM --platform=$BUILDPLATFORM $IMAGE AS First\n\
         ARG TAG TARGETARCH GIVEN UNSET OWN=${BASE}2\n\
         ENV A=1 B=\"${A:-old} $OWN\"\nENV C the $A rest\n\
         FROM first\nRUN x",
    );
    assert_eq!(all[0].origin, Origin::Image("a:1".into()));
    let without_path = |env: &std::collections::BTreeMap<String, String>| {
        let pairs = env.iter().filter(|(name, _)| *name != "PATH");
        pairs.map(|(name, value)| format!("{name}={value};")).collect::<String>()
    };
    assert_eq!(without_path(&all[2].container.env), "A=1;B=old b2;BASE=b;C=the 1 rest;");
    assert_eq!(
        without_path(&runs(&all[2])[0].env),
        "A=1;B=old b2;BASE=b;C=the 1 rest;GIVEN=given;OWN=b2;TAG=1;TARGETARCH=amd64;"
    );
}

#[test]
fn metadata_becomes_the_images_configuration() {
    let container = last(
        "FROM triggers\nWORKDIR /a\nWORKDIR ../$BASE/c/\nUSER u:g\nLABEL \"x y\"=z\nEXPOSE 80 53/UDP\n\
         VOLUME [\"/v\"]\nSTOPSIGNAL SIGINT\nHEALTHCHECK --retries=1 CMD x\nMAINTAINER m\n\
         ENTRYPOINT e f\nONBUILD RUN later",
    )
    .container;
    let shown = serde_json::to_value(Container { env: Default::default(), ..container }).unwrap();
    let expected = serde_json::json!({
        "env": {}, "user": "u:g", "working_dir": "/b/c", "entrypoint": ["/bin/sh", "-c", "e f"],
        "cmd": [], "interpreters": {}, "shell": [], "on_build": ["RUN later"], "labels": {"x y": "z"},
        "exposed_ports": ["53/udp", "80/tcp"], "volumes": ["/v"], "stop_signal": "SIGINT",
    });
    assert_eq!(shown, expected);
    assert_eq!(last("FROM a\nCMD [\"own\"]\nENTRYPOINT [\"e\"]").container.cmd, ["own"]);
    assert_eq!(commands("FROM triggers\nRUN own"), ["/bin/sh|-c|from-base", "/bin/sh|-c|own"]);
    assert_eq!(commands("FROM triggers AS a\nONBUILD RUN b\nFROM a"), ["/bin/sh|-c|b"]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM a AS used\nFROM b AS unused\nADD https://host.test/x /\nFROM c\nFROM scratch AS end\n\
                COPY --from=USED x y\nCOPY --from=2 x y\nRUN --mount=from=d,target=/m z\nFROM e";
    let all = planned(&Dockerfile::parse(text).unwrap(), Some("End")).unwrap();
    let name =
        |it: &Stage| if let Origin::Image(name) = &it.origin { name.clone() } else { "".into() };
    assert_eq!(all.iter().map(name).collect::<String>(), "acd");
}

#[test]
fn a_bind_mount_may_be_at_the_working_directory_of_the_base() {
    let file = Dockerfile::parse("FROM a\nRUN --mount=target=. x\nRUN --mount=from=b y").unwrap();
    let mut images = |_: &str| Ok(Container { working_dir: "/go".into(), ..Container::default() });
    plan(&file, None, &Default::default(), None).unwrap();
    let stage = plan(&file, None, &Default::default(), Some(&mut images)).unwrap().pop().unwrap();
    assert!(runs(&stage).iter().all(|run| run.mounts[0].target == "/go"));
    assert!(planned(&file, None).unwrap_err().text.contains("has / as its target"));
}

#[test]
fn each_refusal_names_its_line_and_its_cause() {
    let doubling = format!("FROM a\nARG A=0123456789\n{}", "ARG A=$A$A\n".repeat(40));
    for (text, line, cause) in [
        ("", 0, "no FROM"),
        ("# syntax=example.test/other\nFROM a", 1, "syntax=example.test/other is not supported"),
        ("RUN x", 1, "only ARG can come before"),
        ("FROM a\n\nFROB \\\n x", 3, "FROB is not an instruction"),
        ("FROM a b", 1, "FROM: it takes an image"),
        ("FROM $NONE", 1, "FROM: $NONE is empty"),
        ("FROM --platform=linux/arm64 a", 1, "FROM: --platform=linux/arm64 is not supported"),
        ("FROM a\nADD https://host.test/x /", 2, "ADD: a URL or a git repository"),
        ("FROM a\nARG U=git@host.test:x\nADD $U /", 3, "ADD: a URL or a git repository"),
        ("FROM a\nRUN --mount=type=ssh x", 2, "RUN: --mount=type=ssh is not supported"),
        ("FROM a\nRUN --network=host x", 2, "RUN: --network=host is not supported"),
        ("FROM a\nRUN --security=insecure x", 2, "RUN: --security=insecure is not supported"),
        ("FROM a\nRUN --mount=type=cache x", 2, "needs a target"),
        ("FROM a\nRUN --mount=target=/x,uid=1 x", 2, "cannot have uid=1"),
        ("FROM a\nRUN <<A\nx", 2, "must end with a line that is exactly \"A\""),
        ("FROM a\nCOPY --form=b x y", 2, "COPY: it has no flag --form"),
        ("FROM a\nCOPY --chmod=9 x y", 2, "COPY: --chmod=9 is not a mode"),
        ("FROM a\nCOPY x", 2, "COPY: it needs a source and a destination"),
        ("FROM a\nCOPY --from=b x y\nFROM a AS b\nCOPY --from=0 x y", 2, "does not come before"),
        ("FROM a\nENV A=1 B", 2, "ENV: \"B\" is not NAME=value"),
        ("FROM a\nSHELL bash", 2, "SHELL: it takes a JSON array"),
        ("FROM a\nWORKDIR ${NONE:?set it}", 2, "NONE: set it"),
        (&doubling, 18, "larger than 512 KiB"),
    ] {
        let problem = Dockerfile::parse(text).and_then(|it| planned(&it, None)).unwrap_err();
        assert!(problem.line == line && problem.text.contains(cause), "{text:.99}: {problem:?}");
    }
    assert!(decode(b"\xff\xfeF\0").unwrap_err().contains("UTF-16"));
}

#[test]
fn a_dollar_sign_does_not_excuse_what_no_base_could_change() {
    for line in ["ARG U=https://host.test/x\nADD $U /", "RUN --mount=type=other,target=/x echo $A"]
    {
        let file = Dockerfile::parse(&format!("FROM a\n{line}")).unwrap();
        assert!(plan(&file, None, &Default::default(), None).is_err(), "{line}");
    }
}

#[test]
fn a_list_of_steps_needs_no_quoting() {
    let steps = [
        BuildStep::env("A", "it's \"$BASE\" \\"),
        BuildStep::workdir("/a b/$BASE"),
        BuildStep::run("echo \\\n# <<A").as_user("u"),
        BuildStep::instruction("RUN --network=none x").no_cache(),
        BuildStep::add(["'x' *"], "y/").mode(0o750),
    ];
    let stage = planned(&Dockerfile::of_steps("a", &steps).unwrap(), None).unwrap().pop().unwrap();
    let run = runs(&stage)[0];
    assert_eq!([&run.env["A"], &run.working_dir, &run.user], ["it's \"b\" \\", "/a b/$BASE", "u"]);
    assert_eq!(run.arguments[2], "echo \\\n# <<A");
    let Action::Copy(copy) = &stage.steps[3].action else { panic!() };
    assert_eq!([&copy.sources[0], &copy.destination], ["'x' *", "/a b/$BASE/y/"]);
    assert_eq!(
        Vec::from_iter(stage.steps.iter().map(|it| it.is_forced)),
        [false, false, true, true]
    );

    let problem = Dockerfile::of_steps("a", &[steps[0].clone().mode(1)]).unwrap_err();
    assert_eq!((problem.line, &*problem.text), (1, "mode does not apply to such a step"));
}
