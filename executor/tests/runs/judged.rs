//! Right, wrong, slow, greedy and crashing programs in each language that graders use.

use std::collections::HashSet;
use std::time::Duration;

use oncevm_executor::{Batch, Case, Status};

use crate::batches::{case, judge};
use crate::support::*;

/// `code` reads a word, prints `before` and a random number, and then does what the word says.
fn assert_verdicts(language: &str, code: &str) {
    let job = job(language, code).memory_mib(128);
    let words = ["right", "wrong", "greedy", "crash", "right"];
    let batch = Batch::new(job.clone()).cases(words.map(|word| case(word, "before\n42")));
    let judged = judge(batch, "accepted wrong_answer out_of_memory error accepted");
    let [right, _, greedy, crashed, _] = &judged.cases[..] else { panic!() };
    assert_eq!(error_kind(&greedy.run), "MemoryLimit");
    assert_eq!(crashed.run.stdout, "before\n");
    assert!((1..96 << 20).contains(&right.run.usage.peak_memory_bytes), "{right:?}");
    let draws = HashSet::<&str>::from_iter([0, 1, 4].map(|index| &*judged.cases[index].run.stderr));
    assert_eq!(draws.len(), 3, "{draws:?}");

    let slow = Batch::new(job.cpu_time(Duration::from_secs(8))).case(case("slow", "before\n42"));
    assert_eq!(judge(slow, "timeout").cases[0].run.stdout, "before\n");
}

#[test]
#[ignore = "fills memory"]
fn python_programs() {
    let code = "
import random, sys
word = input()
print('before'); print(random.random(), file=sys.stderr)
kept = []
while word == 'greedy': kept.append(b'x' * (1 << 20))
while word == 'slow': pass
print(42 if word == 'right' else 41 // (word != 'crash'))";
    assert_verdicts("python", code);
}

#[test]
#[ignore = "fills memory"]
fn ruby_programs() {
    let code = "
word = gets
puts 'before'; warn rand
kept = []
kept << 'x' * (1 << 20) while word == 'greedy'
nil while word == 'slow'
puts word == 'right' ? 42 : 41 / (word == 'crash' ? 0 : 1)";
    assert_verdicts("ruby", code);
}

#[test]
#[ignore = "compiles"]
fn cpp_programs() {
    let code = r#"#include <iostream>
        #include <sys/random.h>
        // A constructor runs anew for each case.
        std::string word = [] { std::ios::sync_with_stdio(false); std::string it; std::cin >> it; return it; }();
        long drawn = [] { long it; getrandom(&it, sizeof it, 0); return it; }();
        int depth(int n) { volatile char frame[1000]; frame[0] = 0; return n ? depth(n - 1) + frame[0] : 0; }
        int main() {
            std::cerr << drawn;
            std::cout << "before\n";
            while (word == "greedy") new std::string(1 << 20, 'x');
            for (volatile bool spins = word == "slow"; spins;) {}
            if (word == "crash") *(volatile int *)0 = 1;
            std::cout << (word == "right" ? 42 : 41) + depth(20000) << '\n';
        }"#;
    assert_verdicts("cpp", code);
}

#[test]
#[ignore = "compiles"]
fn java_programs() {
    let code = r#"import java.util.*;
        public class Main {
            public static void main(String[] args) {
                String word = new Scanner(System.in).next();
                System.out.println("before");
                System.err.print(new Random().nextLong());
                var kept = new ArrayList<byte[]>();
                while (word.equals("greedy")) kept.add(new byte[1 << 20]);
                while (word.equals("slow")) {}
                System.out.println(word.equals("right") ? 42 : 41 / (word.equals("crash") ? 0 : 1));
            }
        }"#;
    assert_verdicts("java", code);
    let asserting = job("java", "void main() { assert false; }");
    assert_eq!(error_kind(&run(asserting.assertions())), "java.lang.AssertionError");
}

#[test]
#[ignore = "compiles"]
fn rust_programs() {
    let code = r#"use std::hash::{BuildHasher, RandomState};
        fn main() {
            let word = std::io::read_to_string(std::io::stdin()).unwrap();
            println!("before");
            eprint!("{}", RandomState::new().hash_one(0));
            while word == "greedy" { std::hint::black_box(vec![1u8; 1 << 20].leak()); }
            while std::hint::black_box(word == "slow") {}
            assert_ne!(word, "crash");
            println!("{}", if word == "right" { 42 } else { 41 });
        }"#;
    assert_verdicts("rust", code);
}

#[test]
#[ignore = "compiles"]
fn a_c_program_is_the_same_whether_it_is_loaded_once_or_for_each_case() {
    let code = r#"#include <fcntl.h>
        #include <stdio.h>
        #include <stdlib.h>
        int read() { int c; while ((c = getchar()) < '0') {} return c - '0'; }
        int main(int count, char **args) {
            int number = read();
            printf("%d %s %d %d\n", number, args[count - 1], open("/", 0), !getenv("ONCEVM_CASE"));
            if (!number) abort();
        }"#;
    for other in ["a", "b"] {
        let cases = [case("1", "1 a 3 1").args(["a"]), Case::new().stdin("0").args([other])];
        let judged = judge(Batch::new(job("c", code)).cases(cases), "accepted error");
        let aborted = &judged.cases[1].run;
        assert_eq!((aborted.signal, &*aborted.stdout), (Some(6), &*format!("0 {other} 3 1\n")));
        assert!(judged.usage.peak_memory_bytes < 8 << 20, "{:?}", judged.usage);
        assert_eq!(judged.compile.unwrap().status, Status::Ok);
    }
}

#[test]
#[ignore = "compiles"]
fn a_compile_error_is_reported_once_and_is_every_cases_verdict() {
    let batch = Batch::new(job("c", "int main() { return x; }")).cases([Case::new(), Case::new()]);
    let judged = judge(batch, "compile_error compile_error");
    assert!(judged.compile.unwrap().stderr.contains("main.c:1:21: error"));
    assert_eq!((judged.passed, &*judged.cases[0].run.stderr), (0, ""));
}
