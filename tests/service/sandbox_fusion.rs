//! `POST /run_code` for each language. The Python client's tests drive it through its own client.

use serde_json::{Value, json};

use crate::support::*;

/// As verl sends it, but for its memory limit, whose machine would take a boot.
fn run_code(server: &Server, language: &str, code: &str) -> Value {
    let limit = if code.contains("numpy") { 256 } else { 128 };
    let request = json!({
        "compile_timeout": 600, "run_timeout": 600, "code": code, "stdin": "21", "memory_limit_MB": limit,
        "language": language, "files": {}, "fetch_files": [],
    });
    let response = server.ask("POST /run_code", &[JSON], request.to_string());
    assert_eq!(response.status, 200, "{response:?}");
    response.json()
}

#[test]
#[ignore = "compiles"]
fn every_language_runs_and_a_compiler_has_its_own_result() {
    let server = serve("");
    for (language, compiles, code) in [
        ("bash", false, "read -r n; echo $((n * 2))"),
        ("nodejs", false, "console.log(require('fs').readFileSync(0) * 2)"),
        (
            "typescript",
            false,
            "import fs from 'fs'; const n: number = +fs.readFileSync(0); console.log(n * 2)",
        ),
        ("ruby", false, "puts gets.to_i * 2"),
        ("python", false, "import numpy; print(numpy.int8(input()) * 2)"),
        (
            "cpp",
            true,
            "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << n * 2 << '\\n'; }",
        ),
        (
            "go",
            true,
            "package main\nimport \"fmt\"\nfunc main() { var n int; fmt.Scan(&n); fmt.Println(n * 2) }",
        ),
        (
            "java",
            true,
            "void main() { int n = Integer.parseInt(IO.readln()); assert (n *= 2) > 0; IO.println(n); }",
        ),
        (
            "rust",
            true,
            r#"fn main() { println!("{}", std::io::read_to_string(std::io::stdin()).unwrap().len() * 21) }"#,
        ),
    ] {
        let response = run_code(&server, language, code);
        let (compiled, run) = (&response["compile_result"], &response["run_result"]);
        let given = json!([response["status"], compiled["return_code"], run["stdout"]]);
        assert_eq!(
            given,
            json!(["Success", compiles.then_some(0), "42\n"]),
            "{language}: {response}"
        );
    }
    let refused = run_code(&server, "cpp", "int main() { x; }");
    let given =
        json!([refused["status"], refused["compile_result"]["return_code"], refused["run_result"]]);
    assert_eq!(given, json!(["Failed", 1, null]));
    assert!(refused["compile_result"]["stderr"].as_str().unwrap().contains("main.cpp:1:14: error"));
}
