//! Python's files of requirements, as their tools write them.

use std::path::Path;

use super::Wanted;
use crate::packages::syntax::Request;

const HASH: &str = "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";

fn try_read(text: &str, files: &[(&str, &str)]) -> Result<Wanted, String> {
    let read = |path: &Path| {
        let found = files.iter().find(|(name, _)| Path::new(name) == path);
        found.map(|(_, text)| (*text).to_owned()).ok_or("absent".into())
    };
    let mut wanted = Wanted::default();
    wanted.add_file(&text.replace("HASH", HASH).replace('\n', "\r\n"), &read).map(|()| wanted)
}

/// The requirements, and the first word of each warning.
#[track_caller]
fn read(text: &str, files: &[(&str, &str)]) -> (String, String) {
    let wanted = try_read(text, files).unwrap();
    let lines = wanted.locked.iter().chain(&wanted.requirements).map(ToString::to_string);
    let warnings = wanted.passed_over.iter().map(|it| it.split_once(" was passed").unwrap().0);
    (Vec::from_iter(lines).join("\n").replace(HASH, "HASH"), Vec::from_iter(warnings).join(" "))
}

#[test]
fn a_registry_and_the_project_itself_are_passed_over_by_name() {
    let project =
        "[project]\nname = 'app'\ndependencies = ['b']\noptional-dependencies.test = ['c']";
    let files = [("pyproject.toml", project)];
    let exported = "# uv export\n-e .\na==1 \\\n    --hash=HASH\n    # via app\n";
    assert_eq!(read(exported, &files), ("a (==1) --hash=HASH".into(), "\".\"".into()));
    assert_eq!(read("-e .[test]\na", &files), ("a\nb\nc".into(), "\".[test]\"".into()));
    assert_eq!(read("-e .\na", &[]), ("a".into(), "\".\" what \".\" depends on".into()));
    let with_index = "-i https://user:secret@a.test/simple\n--extra-index-url=https://b.test\na";
    assert_eq!(read(with_index, &[]), ("a".into(), "--extra-index-url -i".into()));
    for line in ["-e git+https://a.test/b#egg=b", "./b-1.0.tar.gz", "b @ https://a.test/b.whl"] {
        assert!(try_read(line, &[]).unwrap_err().contains("only a registry's"), "{line}");
    }
}

#[test]
fn files_are_included_relative_to_the_one_that_names_them() {
    let files = [
        ("more/dev.txt", "\u{feff}-r ../base.txt\n-c pins.txt\nb"),
        ("more/pins.txt", "a<2"),
        ("base.txt", "-rmore/dev.txt\na"),
        ("bad.txt", "\na=1"),
    ];
    let wanted = try_read("--requirement ./more/dev.txt", &files).unwrap();
    assert_eq!((wanted.requirements.len(), wanted.constraints.len()), (2, 1));
    let error = |text| try_read(text, &files).unwrap_err();
    assert_eq!(error("a\n-r other.txt"), "line 2: cannot include \"other.txt\": absent");
    assert!(error("-r bad.txt").starts_with("line 1: in \"bad.txt\", line 2: \"a=1\""));
}

#[test]
fn a_project_has_its_dependencies_and_its_group_dev() {
    let project = "[project]\nname = 'My_App'\ndependencies = ['a>1', 'sibling']\n\
        [project.optional-dependencies]\nfast = ['b']\nunused = ['x']\n\
        [dependency-groups]\ndev = ['my-app[fast]', {include-group = 'test'}]\ntest = ['c']\ndocs = ['y']\n\
        [tool.uv.sources]\nsibling = {workspace = true}";
    assert_eq!(read(project, &[]), ("a (>1)\nb\nc".into(), "\"sibling\"".into()));
    let error = |text| try_read(text, &[]).unwrap_err();
    assert!(error("[project]\ndynamic = ['dependencies']").contains("dynamic"));
    assert!(error("[project]\n\nname = ").starts_with("line 3: "));
    assert!(error("[packages]\na = '*'").starts_with("this is not a pyproject.toml"));
}

#[test]
fn poetrys_constraints_become_standard_ones() {
    let project = "[tool.poetry.dependencies]\npython = '^3.9'\na = '^1.2.3'\nb = '^0.2'\nc = '~1.2.3'\n\
        d = '1.0'\ne = {version = '>= 1 < 3', extras = ['x'], python = '<3.11'}\nf = '*'\n\
        unused = {version = '*', optional = true}\n[tool.poetry.group.test.dependencies]\ng = '^0.0.3'";
    let expected = "a (<2,>=1.2.3)\nb (<0.3,>=0.2)\nc (<1.3,>=1.2.3)\nd (==1.0)\n\
        e[x] (<3,>=1) ; (python_version < \"3.11\")\nf\ng (<0.0.4,>=0.0.3)";
    assert_eq!(read(project, &[]).0, expected);
}

#[test]
fn a_uv_lock_gives_what_the_project_needs_under_each_condition() {
    let package = |name: &str, version: &str, rest: &str| {
        format!(
            "[[package]]\nname = '{name}'\nversion = '{version}'\n\
             source = {{registry = 'https://a.test'}}\n{rest}\n"
        )
    };
    let lock = [
        "version = 1\n[[package]]\nname = 'app'\nsource = {editable = '.'}\n\
         dependencies = [{name = 'a', extra = ['more']}, {name = 'w', marker = \"os_name == 'nt'\"}]\n\
         optional-dependencies.unused = [{name = 'unused'}]\n\
         dev-dependencies.dev = [{name = 'd', version = '2'}]\n"
            .into(),
        package("a", "1", "wheels = [{hash = 'HASH'}]\noptional-dependencies.more = [{name = 'b'}]"),
        package("b", "1", "dependencies = [{name = 'a'}]"),
        package("d", "1", ""),
        package("d", "2", ""),
        package("w", "1", "dependencies = [{name = 'b'}, {name = 'd', version = '1'}]"),
        package("unused", "1", ""),
    ];
    let expected = "a (==1) --hash=HASH\nb (==1)\nd (==1) ; (os_name == \"nt\")\nd (==2)\n\
                    w (==1) ; (os_name == \"nt\")";
    assert_eq!(read(&lock.concat(), &[]), (expected.into(), String::new()));
    let from_git = lock.concat().replace("registry", "git");
    assert!(try_read(&from_git, &[]).unwrap_err().contains("only a registry's"));
}

#[test]
fn poetrys_locks_and_the_standards_keep_their_markers_and_hashes() {
    let new = "[[package]]\nname = 'a'\nversion = '1'\ngroups = ['main', 'dev']\n\
        markers = {main = \"os_name == 'nt'\"}\nfiles = [{file = 'a.whl', hash = 'HASH'}]\n\
        [[package]]\nname = 'extra'\nversion = '1'\ngroups = ['main']\noptional = true\n\
        [metadata]\nlock-version = '2.1'";
    assert_eq!(read(new, &[]).0, "a (==1) --hash=HASH\na (==1) ; (os_name == \"nt\") --hash=HASH");
    let old = "[[package]]\nname = 'a'\nversion = '1.1'\n[metadata]\nlock-version = '2.0'";
    let wanted =
        try_read(old, &[("pyproject.toml", "[tool.poetry.dependencies]\na = '^1'")]).unwrap();
    let pins = wanted.requirements.iter().chain(&wanted.constraints).map(ToString::to_string);
    assert_eq!(Vec::from_iter(pins), ["a (<2,>=1)", "a (==1.1)"]);
    assert!(try_read(old, &[]).unwrap_err().contains("needs its pyproject.toml"));
    let with_groups = "lock-version = '1.0'\ndefault-groups = ['default']\n[[packages]]\nname = 'a'\n\
        version = '1'\nmarker = \"'default' in dependency_groups or 'x' in extras\"";
    let decided = "a (==1) ; (os_name == \"posix\" or os_name != \"posix\")";
    assert_eq!(read(with_groups, &[]).0, decided);
    let standard = "lock-version = '1.0'\n[[packages]]\nname = 'a'\nversion = '1'\n\
        [[packages]]\nname = 'app'\ndirectory.path = '.'";
    assert_eq!(read(standard, &[]), ("a (==1)".into(), "\"app\"".into()));
}

#[test]
fn a_short_lock_that_stands_for_very_much_is_refused() {
    let ways =
        String::from_iter((0..2000).map(|it| format!("{{name='a',marker='os_name==\"{it}\"'}},")));
    let lock = format!(
        "version = 1\n[[package]]\nname = 'app'\nsource.virtual = '.'\ndependencies = [{ways}]\n\
         [[package]]\nname = 'a'\nversion = '1'\nsource.registry = 'b'"
    );
    assert!(try_read(&lock, &[]).unwrap_err().contains("too many conditions"));
}
