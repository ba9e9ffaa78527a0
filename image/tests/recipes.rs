//! Reading and checking recipes.

use std::fs;

use oncevm_image::{Error, Recipe, Silent, Store};
use tempfile::TempDir;

const HEAD: &str = "format = 1\nname = \"demo\"\n";
const LANGUAGE: &str = "[language]\nextensions = [\"pl\"]\ncommand = [\"perl\", \"main.pl\"]\n";

fn load(text: impl AsRef<[u8]>) -> Result<Recipe, Error> {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("runners")).unwrap();
    fs::write(dir.path().join("runners/warm.pl"), "# warm\n").unwrap();
    fs::write(dir.path().join("demo.toml"), text).unwrap();
    Recipe::from_file(dir.path().join("demo.toml"))
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, cause: &str) {
    let message = load(text).unwrap_err().to_string();
    assert!(message.contains("demo.toml: ") && message.contains(cause), "{message}");
}

#[test]
fn every_builtin_answers_to_its_own_name_and_aliases() {
    for recipe in Recipe::builtins() {
        let aliases = recipe.language.iter().flat_map(|language| &language.aliases);
        let version = recipe.name.find('@').map_or("", |at| &recipe.name[at..]);
        for name in aliases.map(|it| format!("{it}{version}")).chain([recipe.name.clone()]) {
            assert_eq!(Recipe::builtin(&name.to_uppercase()).as_ref(), Some(&recipe), "{name}");
        }
    }
    let runner = Recipe::builtin("py").unwrap().language.unwrap().runner.unwrap();
    assert_eq!(runner.files().next().unwrap().0, "usercustomize.py");
    assert!(runner.files().filter(|(_, source)| !source.is_empty()).count() > 1);
    assert_eq!(Recipe::builtin("cobol"), None);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = format!("{HEAD}[root.files]\n\"/bin/hi\" = '''\n#!/bin/sh\necho hi\n'''\n");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(load(windows).unwrap(), load(text).unwrap());
}

#[test]
fn malformed_files_are_refused_with_line_and_cause() {
    assert_refused(format!("{HEAD}\n[machine]\nmemory = 1\n"), "line 5: unknown field `memory`");
    assert_refused(format!("{HEAD}builtin = true\n"), "line 3: unknown field `builtin`");
    assert_refused(format!("{HEAD}[machine]\nvcpus = \"two\"\n"), "line 4: invalid type");
    assert_refused(format!("{HEAD}[root\n"), "line 3: ");
    assert_refused("", "missing field `format`");
    assert_refused("format = 2\nfuture = true\n", "format is 2");
    assert_refused(b"\xff\xfef\0", "not UTF-8");
    assert_refused("#".repeat(2 << 20), "larger than 1 MiB");
    let message = Recipe::from_file("/no/such.toml").unwrap_err().to_string();
    assert!(message.starts_with("recipe /no/such.toml: cannot read it: No such"), "{message}");
}

#[test]
fn bad_values_are_refused_by_field() {
    for name in ["", "Demo", "../up", ".hidden", "a b", &"a".repeat(65)] {
        assert_refused(format!("format = 1\nname = {name:?}"), &format!("name: {name:?} must"));
    }
    for package in ["--hook=x", "vim-", "a,b", "a b", "./x.deb", "?essential", "vim=1", "x"] {
        assert_refused(format!("{HEAD}root.packages = [{package:?}]"), "root.packages: ");
    }
    for path in ["opt", "/", "/opt/../..", "/opt//x", "/tmp", "/workspace/x"] {
        assert_refused(format!("{HEAD}root.directories = [{path:?}]"), "root.directories: ");
        assert_refused(format!("{HEAD}root.files.{path:?} = ''"), "root.files: ");
        assert_refused(format!("{HEAD}root.symlinks.{path:?} = 'x'"), "root.symlinks: ");
    }
    for (line, cause) in [
        ("description = \"a\\nb\"", "description: "),
        ("root.suite = '--help'", "root.suite: "),
        ("root.prepare = [[]]", "root.prepare has an empty command"),
        ("root.prepare = [['A=b', 'true']]", "root.prepare: "),
        ("machine.memory_mib = 63", "machine.memory_mib: 63 must be from 64 to 65536"),
        ("machine.memory_mib = 65537", "machine.memory_mib: "),
        ("machine.cached = ['usr/bin']", "machine.cached: "),
        ("machine.vcpus = 0", "machine.vcpus: "),
        ("machine.vcpus = 33", "machine.vcpus: "),
        ("machine.writable_mib = 0", "machine.writable_mib: "),
        ("machine.processes = 0", "machine.processes: "),
        ("env.'A=B' = 'c'", "env: "),
        ("sandbox_env.'A=B' = 'a'", "sandbox_env: "),
        ("env.A = \"\\u0000\"", "free of NUL"),
        ("language = { extensions = [], command = ['x'] }", "language.extensions is empty"),
        ("language = { extensions = ['.x'], command = ['x'] }", "language.extensions: "),
        ("language = { extensions = ['x'], command = [] }", "language.command has an empty"),
    ] {
        assert_refused(format!("{HEAD}{line}"), cause);
    }
    for (line, cause) in [
        ("aliases = ['A']", "language.aliases: "),
        ("interpreters = ['/bin/perl']", "language.interpreters: "),
        ("runner.file = 'absent.pl'", "language.runner.file \"absent.pl\": cannot read it"),
        ("runner = { file = 'runners/warm.pl', helpers = ['absent'] }", "\"absent\": cannot read"),
        ("runner = { file = 'runners/warm.pl', helpers = ['warm.pl'] }", "named unlike"),
        ("runner = { file = 'runners/warm.pl', cells = [] }", "cells has an empty command"),
        ("runner.file = '/warm.pl'", "language.runner.file: "),
        ("runner = { file = 'runners/warm.pl', source = 'x' }", "source cannot be set"),
        ("runner = { file = 'runners/warm.pl', cold_env = ['*X'] }", "language.runner.cold_env: "),
    ] {
        assert_refused(format!("{HEAD}{LANGUAGE}{line}"), cause);
    }
}

#[test]
fn a_base_is_one_path_or_one_plain_reference() {
    let digest = format!("sha256:{}", "0a".repeat(32));
    for reference in ["app", "team/app:1.2", "host.test:5000/a/b_c", &format!("app:1@{digest}")] {
        load(format!("{HEAD}root.from.registry = {reference:?}")).unwrap();
    }
    for reference in
        ["", "--help", "docker://app", "oci:/etc", "dir:a/b", "a b", "../a", "a@sha256:00", "a:b:c"]
    {
        assert_refused(format!("{HEAD}root.from.registry = {reference:?}"), "root.from.registry: ");
    }
    for (lines, cause) in [
        ("root.from = {}", "exactly one of"),
        ("root.from = { tar = 'a', oci = 'b' }", "exactly one of"),
        ("root.from = { tar = 'a', tag = 'b' }", "root.from.tag needs root.from.oci"),
        ("root.from = { tar = 'a', beside = '/' }", "unknown field `beside`"),
        ("root.from.folder = '/srv'", "relative to the recipe"),
        ("root.from.tar = 'a'\nroot.packages = ['jq']", "excludes root.suite and root.packages"),
        ("root.from.tar = 'a'\nroot.prepare = [['true']]", "use root.steps"),
        ("root.steps = [[]]", "root.steps has an empty command"),
    ] {
        assert_refused(format!("{HEAD}{lines}"), cause);
    }
}

/// An image's digest covers this text, so a new field must not show until a recipe sets it.
#[test]
fn a_minimal_recipe_keeps_its_defaults_and_its_stored_form() {
    let recipe = load(format!("{HEAD}{LANGUAGE}runner.file = 'runners/warm.pl'")).unwrap();
    let stored = concat!(
        r#"{"format":1,"name":"demo","description":"","root":{"suite":"bookworm","packages":[],"#,
        r#""directories":[],"files":{},"symlinks":{},"prepare":[]},"machine":{"memory_mib":256,"#,
        r#""vcpus":1,"writable_mib":128,"processes":256,"kernel_arguments":""},"env":{},"#,
        r#""language":{"aliases":[],"extensions":["pl"],"interpreters":[],"#,
        r#""command":["perl","main.pl"],"runner":{"file":"runners/warm.pl","#,
        r##""source":"# warm\n","command":["perl","main.pl"],"env":{},"cold_env":[]}}}"##,
    );
    assert_eq!(serde_json::to_string(&recipe).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Recipe>(stored).unwrap(), recipe);
    let runner = recipe.language.unwrap().runner.unwrap();
    assert_eq!(Vec::from_iter(runner.files()), [("warm.pl", "# warm\n")]);

    let recipe = load(format!("{HEAD}sandbox_env.A = 'a'")).unwrap();
    assert_eq!((&*recipe.sandbox_env["A"], recipe.language), ("a", None));
}

#[test]
fn a_recipe_changed_in_code_is_checked_again() {
    let dir = TempDir::new().unwrap();
    let mut recipe = load(HEAD).unwrap();
    recipe.name = "../escape".into();
    let error = Store::open(dir.path()).unwrap().build(&recipe, &Silent).unwrap_err();
    assert!(matches!(error, Error::Recipe { .. }), "{error}");
}

#[test]
fn a_version_selects_its_own_image_or_the_default() {
    for (asked, found) in [
        ("python@3.13", Some("python")),
        ("PY@3.11", Some("python@3.11")),
        ("node", Some("javascript")),
        ("node@22", Some("javascript@22")),
        ("c++", Some("cpp")),
        ("python@3", None),
        ("python@", None),
        ("_python", None),
    ] {
        assert_eq!(Recipe::builtin(asked).map(|it| it.name).as_deref(), found, "{asked}");
    }
    assert!(!Recipe::builtin("python@3.11").unwrap().answers_to("python"));
}

#[test]
fn a_recipe_adds_to_the_one_that_it_extends() {
    let python = Recipe::builtin("python").unwrap();
    let own =
        "root.packages = ['jq']\nmachine.memory_mib = 512\nroot.files.'/usr/bin/python' = 'a'";
    let recipe = load(format!("{HEAD}extends = 'PY'\n{own}")).unwrap();
    assert_eq!(recipe.root.packages, [python.root.packages, vec!["jq".into()]].concat());
    assert_eq!((recipe.machine.memory_mib, &recipe.env), (512, &python.env));
    assert!(!recipe.root.symlinks.contains_key("/usr/bin/python"));
    assert!(!recipe.answers_to("py") && recipe.description.is_empty());
    assert_eq!(recipe.language.unwrap().runner, python.language.unwrap().runner);

    assert_refused(format!("{HEAD}extends = 'cobol'"), "extends \"cobol\": it is neither");
    assert_refused(format!("{HEAD}extends = 'demo.toml'"), "extend each other in a cycle");
    assert_refused(format!("{HEAD}extends = 'python'\nroot.pakages = []"), "line 4: unknown field");
}

#[test]
fn a_parents_files_are_relative_to_the_parent() {
    let dir = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    fs::create_dir(dir.path().join("base")).unwrap();
    write("base/warm.pl", "# warm");
    write("base/perl.toml", &format!("{HEAD}{LANGUAGE}runner.file = 'warm.pl'"));
    write("more.pl", "# more");
    let own = "language.command = ['perl', '-w', 'main.pl']\nlanguage.runner.helpers = ['more.pl']";
    write("own.toml", &format!("{HEAD}extends = 'base/perl.toml'\n{own}"));
    let recipe = Recipe::from_file(dir.path().join("own.toml")).unwrap();
    let runner = recipe.language.unwrap().runner.unwrap();
    assert_eq!(Vec::from_iter(runner.files()), [("warm.pl", "# warm"), ("more.pl", "# more")]);
    assert_eq!(runner.command, ["perl", "-w", "main.pl"]);
}
