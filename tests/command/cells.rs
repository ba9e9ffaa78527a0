//! Cells and their displays on the command line.

use std::fs;

use crate::support::{call, finish, oncevm};

const CELL: &str = "
class Table:
    def _repr_html_(self): return '<table>'
    def __repr__(self): return 'a table'
print('first')
display(b'\\x89PNG', mime='image/png')
Table()";

#[test]
fn displays_are_saved_and_named_and_no_file_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read(dir.path().join(name)).unwrap();
    fs::write(dir.path().join("display-1.png"), "older").unwrap();
    let words = ["run", "python", "-t", "10m", "--mode", "cell", "-c", CELL];
    let run = call(&[&words[..], &["--displays", dir.path().to_str().unwrap()]].concat());
    run.assert(0, "first\na table\n");
    for (name, content) in [
        ("display-2.png", &b"\x89PNG"[..]),
        ("display-3.html", b"<table>"),
        ("display-3.txt", b"a table"),
    ] {
        assert!(read(name) == content && run.stderr.contains(name), "{name}: {run:?}");
    }
    assert_eq!(read("display-1.png"), b"older");

    let run = finish(oncevm(&words).env("TMPDIR", dir.path()), "");
    let named = run.stderr.lines().find_map(|line| line.strip_prefix("oncevm: saved ")).unwrap();
    assert_eq!(fs::read(named).unwrap(), b"\x89PNG");
    call(&[&words[..], &["--displays", "/dev/null/a"]].concat()).assert_refused("cannot save");
}

#[test]
fn a_cells_result_is_printed_as_json() {
    call(&["run", "python", "-t", "10m", "--mode", "CELL", "-c", "'4' + '2'"])
        .assert(0, "\"42\"\n");
}
