//! C, C++, Rust and Java.

use std::time::SystemTime;

use oncevm_executor::{Job, Run, Status};
use serde_json::json;

use crate::support::*;

/// `code` must print its first argument and its first line of input, with a space between them.
fn assert_runs_and_is_cached(language: &str, code: &str) {
    // The cache outlives the test.
    let code = format!("{code}\n// {:?}", SystemTime::now());
    let run = |word: &str| {
        run_expecting(Status::Ok, job(language, &code).args([word]).stdin("wörld\nmore\n"))
    };
    let (first, second) = (run("héllo"), run("two words"));
    assert_eq!((&*first.stdout, &*second.stdout), ("héllo wörld\n", "two words wörld\n"));
    assert!(first.usage.compile_ms > 0.0 && second.usage.compile_ms == 0.0);
}

#[track_caller]
fn assert_error(run: &Run, kind: &str, start_of_message: &str) {
    let error = run.error.as_ref().unwrap();
    assert!(error.kind == kind && error.message.starts_with(start_of_message), "{error:?}");
}

fn not_compiled(job: Job) -> Run {
    run_expecting(Status::CompileError, job)
}

mod c {
    use super::*;

    #[test]
    #[ignore = "compiles"]
    fn a_program_runs_and_is_cached() {
        let code = r#"#include <stdio.h>
            int main(int, char **argv) { char line[99]; printf("%s %s", argv[1], fgets(line, 99, stdin)); }"#;
        assert_runs_and_is_cached("c", code);
    }

    #[test]
    #[ignore = "compiles"]
    fn the_message_is_the_first_error_and_not_a_warning() {
        let run = not_compiled(job("c", "#warning first\nint main() { return x; }"));
        assert_error(&run, "CompileError", "main.c:2:21: error: ");
    }

    #[test]
    #[ignore = "compiles"]
    fn lines_printed_before_a_crash_are_kept() {
        let code = "#include <stdio.h>\nint main() { puts(\"before\"); *(volatile int *)0 = 1; }";
        let run = run_expecting(Status::Signaled, job("c", code));
        assert_eq!((run.signal, &*run.stdout), (Some(11), "before\n"));
    }

    #[test]
    #[ignore = "compiles"]
    fn a_function_uses_the_jobs_headers_and_sources() {
        let code = r#"#include <stdio.h>
            #include <stdlib.h>
            #include "root.h"
            int main() {
                double n;
                fscanf(fopen(getenv("ONCEVM_INPUTS"), "r"), "%lf", &n);
                fprintf(fopen(getenv("ONCEVM_RESULT"), "w"), "%g", root(n));
            }"#;
        let job = job("c", code)
            .file("root.h", "double root(double);")
            .file("lib/root.c", "#include <math.h>\ndouble root(double n) { return sqrt(n); }")
            .file("main.c", "int main() { return 1; }");
        assert_eq!(run_expecting(Status::Ok, job.inputs(json!(49))).result, Some(json!(7)));
    }
}

mod cpp {
    use super::*;

    #[test]
    #[ignore = "compiles"]
    fn a_program_runs_and_is_cached() {
        let code = r#"#include <iostream>
            int main(int, char **argv) { std::string word; std::cin >> word; std::cout << argv[1] << ' ' << word << '\n'; }"#;
        assert_runs_and_is_cached("c++", code);
    }

    #[test]
    #[ignore = "compiles"]
    fn nothing_is_included_unasked() {
        let run = not_compiled(job("cpp", "int main() {\nstd::cout << 1; }"));
        assert_error(&run, "CompileError", "main.cpp:2:6: error: ");
    }

    #[test]
    #[ignore = "compiles"]
    fn an_uncaught_exception_is_reported() {
        let code = "#include <iostream>\nint main() { throw std::runtime_error(\"broken\"); }";
        let run = run_expecting(Status::Signaled, job("cpp", code));
        assert_error(&run, "std::runtime_error", "broken");
    }

    #[test]
    #[ignore = "compiles"]
    fn headers_are_precompiled_unless_a_macro_changes_them() {
        let script = r#"for start in '#include <iostream>' '#include <bits/stdc++.h>' \
                '#define _GLIBCXX_ASSERTIONS\n#include <iostream>'; do
            printf '%b\n' "$start" | g++ -std=gnu++23 -O2 -H -E -fpch-preprocess -x c++ - 2>&1 >/dev/null | head -c1
        done"#;
        // GCC marks a header that it took with "!", and one that it passed over with "x".
        assert_eq!(output(command("cpp", ["sh", "-c", script])), "!!x");
    }
}

mod rust {
    use super::*;

    #[test]
    #[ignore = "compiles"]
    fn a_program_runs_and_is_cached() {
        let code = r#"fn main() {
            let line = std::io::stdin().lines().next().unwrap().unwrap();
            println!("{} {line}", std::env::args().nth(1).unwrap());
        }"#;
        assert_runs_and_is_cached("rs", code);
    }

    #[test]
    #[ignore = "compiles"]
    fn a_compile_error_names_its_line() {
        let run = not_compiled(job("rust", "fn main() {\nlet n: i32 = \"\"; }"));
        assert_error(&run, "CompileError", "main.rs:2:14: error[E0308]: mismatched types");
    }

    #[test]
    #[ignore = "compiles"]
    fn a_panic_in_a_module_of_edition_2024_names_its_line() {
        let module =
            "pub fn check() { if let Some(n) = Some(1) && n > 0 {\npanic!(\"n is {n}\") } }";
        let job = job("rust", "mod util; fn main() { util::check() }").file("util.rs", module);
        let run = run_expecting(Status::Error, job);
        assert_error(&run, "panic", "n is 1");
        assert_eq!(run.exit_code, Some(101));
        assert!(run.error.unwrap().traceback.contains("util.rs:2:1"));
    }
}

mod java {
    use super::*;

    #[test]
    #[ignore = "compiles"]
    fn a_program_runs_and_is_cached() {
        let code = r#"package com.example;
            public class AnyName {
                public static void main(String[] args) { IO.println(args[0] + " " + IO.readln()); }
            }"#;
        assert_runs_and_is_cached("java", code);
    }

    #[test]
    #[ignore = "compiles"]
    fn a_compile_error_names_its_line() {
        let run = not_compiled(job("java", "void main() {\nint n = x; }"));
        assert_error(&run, "CompileError", "main.java:2: error: cannot find symbol");
        assert_error(&not_compiled(job("java", "class A {}")), "MissingMain", "a script needs");
    }

    #[test]
    #[ignore = "compiles"]
    fn an_exception_has_only_the_users_frames_warm_or_cold() {
        let other = "class Util {\nstatic int divide(int n) { return 1 / n; } }";
        let warm = job("java", "void main() { Util.divide(0); }").file("src/Util.java", other);
        for job in [warm.clone(), warm.env("A", "b")] {
            let run = run_expecting(Status::Error, job);
            assert_error(&run, "java.lang.ArithmeticException", "/ by zero");
            let traceback = run.error.unwrap().traceback;
            let frames: Vec<_> = traceback.lines().skip(1).collect();
            assert_eq!(frames, ["\tat Util.divide(Util.java:2)", "\tat main.main(main.java:1)"]);
        }
    }

    #[test]
    #[ignore = "compiles"]
    fn a_full_heap_is_reported() {
        let code = "static List<long[]> all = new ArrayList<>();
            void main() { while (true) all.add(new long[10_000]); }";
        let run = run_expecting(Status::Error, job("java", code));
        assert_error(&run, "java.lang.OutOfMemoryError", "Java heap space");
    }

    #[test]
    #[ignore = "compiles"]
    fn a_function_takes_and_returns_json() {
        let code = "record Order(long id, LocalDate day, BigDecimal price) {}
            Object handler(Order order) {
                if (order.id() == 0) return Double.NaN;
                return new HashMap<>() {{ put(\"next\", new Order(order.id(), order.day().plusDays(1), order.price())); }};
            }";
        let call = |inputs| run(job("java", code).inputs(inputs));
        let order = |day| json!({"id": i64::MAX, "day": day, "price": "1.10"});
        assert_eq!(call(order("2024-02-28")).result, Some(json!({"next": order("2024-02-29")})));
        assert_eq!(error_kind(&call(json!({"id": 1u64 << 63}))), "InvalidInputs");
        assert_eq!(error_kind(&call(json!({"id": 0}))), "InvalidResult");
    }

    #[test]
    #[ignore = "compiles"]
    fn each_run_draws_its_own_random_numbers() {
        let code = "void main() {
            List.of(new Random().nextLong(), Math.random(), StrictMath.random(), UUID.randomUUID(),
                ThreadLocalRandom.current().nextLong(), new SplittableRandom().nextLong(),
                new SecureRandom().nextLong(), RandomGenerator.getDefault().nextLong()).forEach(IO::println);
        }";
        // The first run compiles, which would make its clock differ.
        let [_, one, other] = [(); 3].map(|()| output(job("java", code)));
        let differing = one.lines().zip(other.lines()).filter(|(one, other)| one != other);
        assert_eq!(differing.count(), 8, "{one}{other}");
    }

    #[test]
    #[ignore = "compiles"]
    fn a_sandbox_compiles_with_or_without_its_server() {
        let sandbox = sandbox("java");
        let print = |n| {
            succeeded(run_in(&sandbox, job("java", &format!("void main() {{ IO.print({n}); }}"))))
        };
        assert_eq!([print(1).stdout, print(2).stdout], ["1", "2"]);
        stdout_of(&sandbox, "kill -KILL $(cat /run/oncevm/job/javac.idle)");
        assert_eq!(print(3).stdout, "3");
    }
}
