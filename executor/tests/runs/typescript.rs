//! TypeScript's scripts, functions and cells.

use oncevm_executor::Status;
use serde_json::json;

use crate::support::*;

#[test]
fn a_function_uses_enums_and_the_projects_files() {
    let code = "import { Shape, Kind } from './shapes.js';
        class Square implements Shape { constructor(readonly side: number) {} }
        export const handler = (side: number) => [Kind[Kind.Flat], new Square(side)];";
    let shapes = "export interface Shape { side: number } export enum Kind { Flat }";
    for ending in ["", "await 0"] {
        let job = job("ts", &format!("{code}{ending}")).file("shapes.ts", shapes).inputs(json!(2));
        assert_eq!(run_expecting(Status::Ok, job).result, Some(json!(["Flat", {"side": 2}])));
    }
}

#[test]
fn errors_have_the_line_of_the_source_and_not_of_its_javascript() {
    for (last_line, kind) in [
        ("null!.length", "TypeError"),
        ("await 0; null!.length", "TypeError"),
        ("let a: = 1", "SyntaxError"),
        ("let a; let a", "SyntaxError"),
    ] {
        let code = format!("interface Gone {{\n}}\n\n{last_line}");
        let run = run_expecting(Status::Error, job("typescript", &code));
        assert_eq!(error_kind(&run), kind);
        for text in [&run.error.unwrap().traceback, &run.stderr] {
            assert!(text.contains("/workspace/main.ts:4:") && !text.contains("oncevm"), "{text}");
        }
    }
}

#[test]
fn cells_keep_their_declarations_and_their_lines() {
    let sandbox = sandbox("typescript");
    let declare = "import { sep } from 'path';\ntype N = number;\n\nconst f = (n: N) => n.a.b;";
    succeeded(cell(&sandbox, declare));
    assert_eq!(cell(&sandbox, "enum E { A = 2 }\n[E.A, sep]").result, Some(json!([2, "/"])));
    let traceback = cell(&sandbox, "type M = 1;\nf(1 as M)").error.unwrap().traceback;
    assert!(traceback.contains("<cell 1>:4:") && traceback.contains("<cell 3>:2:"), "{traceback}");
}

#[test]
#[ignore = "starts Node cold"]
fn commands_run_typescript_and_check_its_types() {
    let with_file = |args| {
        command("ts", args).file("a.ts", "enum E { A } let n: number = E[0]; console.log(n)")
    };
    assert_eq!(output(with_file(["node", "a.ts"])), "A\n");
    let checked = run_expecting(Status::Error, with_file(["tsc", "a.ts"]));
    assert!(checked.stdout.contains("error TS2322"), "{checked:?}");
}
