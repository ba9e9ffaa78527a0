use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use super::*;
use crate::{Changed, Silent, Task};

fn request(language: &str, names: &[&str], file: &str) -> Result<Option<Packages>, Error> {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let (recipe, read) = (Recipe::builtin(language).unwrap(), |_: &Path| Err("absent".into()));
    Packages::new(&recipe, &names, Some((file, &read)), None, &mut Vec::new())
}

#[track_caller]
fn accepted(language: &str, names: &[&str], file: &str) -> Packages {
    request(language, names, file).unwrap().unwrap()
}

#[track_caller]
fn assert_refused(language: &str, names: &[&str], file: &str, cause: &str) {
    let message =
        request(language, names, file).expect_err(&format!("{names:?} {file}")).to_string();
    assert!(message.contains(cause), "{message}");
}

/// As an editor on Windows saves it.
fn saved(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

fn inline(code: &str) -> Result<Option<Packages>, Error> {
    let recipe = Recipe::builtin("python").unwrap();
    Packages::new(&recipe, &[], None, Some(code.as_bytes()), &mut Vec::new())
}

#[test]
fn no_name_is_a_flag_a_path_or_a_url() {
    let long = "a".repeat(300);
    let flags = ["-e", "--index-url=x", "-r x", "a\n--pre", "a.test/b@-x"];
    let paths = [".", "..", "../a", "./a", "/a", "~/a", "a\\b", "a@../b", "@a/../b", "a.test/../b"];
    let urls =
        ["file:a", "https://a.test/b", "git+ssh://a.test/b", "a@file:b", "a @ https://a.test"];
    let malformed = ["", "a\0", "$HOME", "a;b`c`", "ä", &long];
    for language in ["python", "javascript", "ruby", "go"] {
        for name in [&flags[..], &paths, &urls, &malformed].concat() {
            assert_refused(language, &[name], "", "packages: ");
        }
    }
    for (language, name) in [
        ("python", "a.whl"),
        ("python", "a==1+b.ZIP"),
        ("javascript", "user/repository"),
        ("javascript", "a@user/repository"),
        ("javascript", "a@b.tgz"),
        ("javascript", "a@npm:b@github:c/d"),
        ("ruby", "a.gem"),
    ] {
        assert_refused(language, &[name], "", "is a path, a URL or a repository");
    }
    assert_refused("python", &["a; os_name == 'b -r c'"], "", "is not a requirement");
    assert_refused("go", &["std"], "", "is not a module");
}

#[test]
fn requests_are_bounded_and_may_be_empty() {
    assert_refused("python", &["a"; 101], "", "more than 100");
    assert_refused("python", &[], &"a\n".repeat(5 << 20), "larger than 8 MiB");
    assert_refused("bash", &["a"], "", "packages: image bash takes no packages");
    for (language, file) in [("bash", " "), ("python", "# none"), ("js", "{}"), ("go", "module a")]
    {
        assert_eq!(request(language, &[], file).unwrap(), None);
    }
}

#[test]
fn python_requirements_have_one_spelling() {
    let plain = accepted("python", &["a-b[x,y]>=1,<2", "c; os_name == \"posix\""], "");
    let file = "# Made by hand\n--require-hashes\nC ;os_name  == 'posix'\n\nA_.B [Y, x] (<2, >= 1) # why\n";
    assert_eq!(accepted("python", &[], &saved(file)), plain);
    assert_ne!(accepted("python", &["a==1"], ""), accepted("python", &["a==2"], ""));

    let [one, two] = ["a", "b"].map(|digit| format!("sha256:{}", digit.repeat(64)));
    let locked =
        format!("a==1 \\\n    --hash={two} \\\n    --hash {}\n    # via b\n", one.to_uppercase());
    let in_line = accepted("python", &[], &format!("a==1 --hash={one} --hash={two}"));
    assert_eq!(accepted("python", &[], &saved(&locked)), in_line);
    assert_ne!(accepted("python", &["a==1"], ""), in_line);

    assert_eq!(accepted("python", &[], "a\n-i https://a.test"), accepted("python", &["a"], ""));
    assert_refused("python", &[], "a\n--user", "requirements: line 2: the option \"--user\"");
    let only = |value: &str| accepted("python", &["a"], &format!("--only-binary{value}"));
    assert_eq!(only(" x,:none:,B_c, d"), only("=d,b-c"));
    assert_ne!(only("=:all:"), only("=:none:"));
    assert_refused("python", &[], "--only-binary a -r b", "takes projects' names");
    assert_refused("python", &[], "a==1 --hash=md5:00", "not a SHA-256");
    assert_refused("python", &[], "a==1 --config-settings=b=c", "is not a requirement");
    assert_refused("python", &[], "a=1", "is not a requirement");
}

#[test]
fn a_script_declares_its_dependencies() {
    let block = "# /// script\n# requires-python = '>=3'\n#\n# dependencies = [\n#   'Rich>1',\n# ]\n# ///\n";
    let wanted = Some(accepted("python", &["rich>1"], ""));
    assert_eq!(inline(&saved(block)).unwrap(), wanted);
    assert_eq!(inline(&format!("#!/bin/python\n{block}# More\nprint()")).unwrap(), wanted);
    assert_eq!(inline(&block.replace("# ///\n", "")).unwrap(), None);
    assert_eq!(inline("print('# /// script')").unwrap(), None);
    for (code, cause) in [
        (format!("{block}\n{block}"), "code: it has more than one"),
        (block.replace("# ]\n", ""), "code: its `# /// script` block is malformed"),
        (block.replace("Rich>1", "./a"), "code: \"./a\" is a path"),
    ] {
        assert!(inline(&code).unwrap_err().to_string().starts_with(cause), "{code}");
    }
}

#[test]
fn npm_files_keep_only_what_says_which_packages() {
    let named = accepted("js", &["JSONStream", "@a/b@>=1 <2 || 3", "c@npm:@d/e@next"], "");
    let file = json!({
        "name": "app", "bin": "a.js", "scripts": {"preinstall": "false"},
        "dependencies": {"c": "npm:@d/e@next", "@a/b": ">=1 <2 || 3", "JSONStream": "*"},
    });
    assert_eq!(accepted("js", &[], &saved(&format!("{file:#}"))), named);

    let lock = |dir: &str, package: serde_json::Value| {
        json!({"lockfileVersion": 3, "packages": {"": {}, dir: package}}).to_string()
    };
    let from = |place: &str| lock("node_modules/a", json!({"version": "1.0.0", "resolved": place}));
    assert_eq!(
        accepted("js", &[], &from("https://a.test")),
        accepted("js", &[], &from("http://b.test"))
    );
    for file in [
        from("git+ssh://a.test/b"),
        from("../a"),
        lock("node_modules/../../a", json!({"version": "1.0.0"})),
        lock("node_modules/a", json!({"version": "1.0.0", "dependencies": {"b": "file:c"}})),
        json!({"devDependencies": {"a": "workspace:*"}}).to_string(),
        json!({"overrides": {"a": {"b": "https://a.test"}}}).to_string(),
    ] {
        assert_refused("js", &[], &file, "is a path, a URL or a repository");
    }
    let program = json!({"version": "1.0.0", "bin": {"a": "../../b"}});
    assert_refused("js", &[], &lock("node_modules/a", program), "outside its own directory");
    assert_refused("js", &[], &lock(&"node_modules/a/".repeat(99), json!({})), "is longer than");
    assert_refused("js", &[], r#"{"lockfileVersion": 1}"#, "lockfileVersion 1");
    assert_refused("js", &[], r#"{"workspaces": []}"#, "workspaces");
    assert_refused("js", &[], "# yarn lockfile v1", "not a package.json");
    assert_refused("js", &["a@1", "a@2"], "", "both");
}

#[test]
fn a_gemfile_lock_pins_every_gem() {
    let lock = "PATH\n  remote: .\n  specs:\n    own (1)\n\nGEM\n  remote: https://a.test/\n  specs:\n    \
                Ab (1.2-arm64-darwin)\n      c (~> 2)\n    c (2.0.rc1)\n\nPLATFORMS\n  ruby\n\n\
                DEPENDENCIES\n  Ab (>= 1)\n  c\n  own!\n\nBUNDLED WITH\n   2.5.0\n";
    assert_eq!(
        accepted("ruby", &[], &saved(lock)),
        accepted("ruby", &["c = 2.0.rc1", "Ab:1.2"], "")
    );
    let platforms = "GEM\n  specs:\n    a (1)\n    a (2-x86_64-linux)\n    a (3-x86_64-mingw)\n    \
                     b (1-java)\n    b (2)\n    b (3-x64-mingw)\nDEPENDENCIES\n  a\n  b";
    assert_eq!(accepted("ruby", &[], platforms), accepted("ruby", &["a:2", "b:2"], ""));
    assert_eq!(accepted("ruby", &["a:~>1, <1.5"], ""), accepted("ruby", &["a < 1.5", "a~> 1"], ""));
    let from_git = "GIT\n  remote: https://a.test/b";
    assert_refused("ruby", &[], from_git, "line 2: \"https://a.test/b\" is");
    assert_refused("ruby", &[], "source 'https://a.test'\ngem 'a'", "A Gemfile is a program");
    assert_refused("ruby", &[], "GEM\n  specs:\n    ../a (1)", "line 3");
}

#[test]
fn a_go_mod_keeps_only_what_selects_modules() {
    let file = "module app // mine\n\ngo 1.24.4\ntoolchain go1.25.0\nrequire (\n\t\"a.test/B\" v1.0.0\n\
                \tc.test/d v0.1.0 // indirect\n)\nreplace c.test/d => e.test/f v2.0.0+incompatible\n";
    let plain = "replace c.test/d=>e.test/f v2.0.0+incompatible\nrequire a.test/B v1.0.0\n\
                 require c.test/d v0.1.0 //indirect";
    assert_eq!(accepted("go", &[], &saved(file)), accepted("go", &[], plain));
    assert_eq!(accepted("go", &["a.test/b/..."], ""), accepted("go", &["a.test/b@latest"], ""));
    assert_refused("go", &[], "replace a.test/b => ../b", "line 1: \"../b\" is a path");
    assert_refused("go", &[], "replace a.test/b => /b v1.0.0", "is a path");
    assert_refused("go", &[], "require (\na.test/b v1.0.0", "not closed");
    assert_refused("go", &[], "a.test/b v1.0.0 h1:abc=", "not a line of a go.mod");
}

#[test]
fn go_is_never_sent_to_a_modules_own_host() {
    assert_eq!(go::proxies("https://a|direct,https://b,direct").unwrap(), "https://a|https://b");
    assert_eq!([go::proxies("direct"), go::proxies("off")], [None, None]);
}

#[test]
fn messages_do_not_show_the_hosts_registries() {
    assert_eq!(client::redact_urls("GET https://u:p@a/b - 404"), "GET <address> - 404");
}

/// Writes one endless file.
struct Flood;

impl Guests for Flood {
    fn run(
        &self,
        _: &Task<'_>,
        apply: &mut dyn FnMut(&Path, Changed<'_>) -> std::io::Result<()>,
    ) -> Result<(), Error> {
        let outcome = apply("/opt/handover/a".as_ref(), Changed::File(0, &mut std::io::repeat(0)));
        outcome.map_err(|cause| Error::Io { action: "flood".into(), cause })
    }

    fn working_space_mib(&self) -> u64 {
        3
    }
}

#[test]
fn clients_and_guests_are_stopped_at_their_bounds() {
    let work = tempfile::tempdir().unwrap();
    let image = Image::unlisted(&Recipe::builtin("python").unwrap(), "/dev/null".as_ref()).unwrap();
    let steps = Steps::new(&Silent);
    let staging =
        Staging::new(&image, &Flood, &|| Ok(None), work.path(), &steps, "packages").unwrap();
    let run = |script: &str, time: Duration| {
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(work.path());
        staging.supervise(&mut command, Instant::now() + time).err().unwrap().to_string()
    };
    assert!(run("sleep 600 & sleep 600", Duration::from_millis(50)).contains("took over"));
    let hoard = "head -c 4000000 /dev/zero >big; sleep 600";
    assert!(run(hoard, Duration::from_secs(60)).contains("larger than a volume's 1 MiB"));

    let input = staging.volume.path();
    let step = guest::Step { label: "", input, command: Vec::new(), needs_compiler: false };
    let error = staging.run_in_guest(step).unwrap_err();
    assert!(error.to_string().contains("larger than a volume's"));
}
