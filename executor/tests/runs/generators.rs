//! Random numbers in clones of a snapshot and copies of a sandbox. Python's cells are in
//! `python.rs`.

use std::collections::HashSet;

use oncevm_executor::{Job, Sandbox, SandboxSpec};

use crate::sandboxes::read_until;
use crate::support::*;

/// Each defines `draw`, which gives a line with a word from every generator.
const JAVASCRIPT: &str = "
const nodeCrypto = require('node:crypto'), web = nodeCrypto.webcrypto;
const inContext = require('node:vm').runInNewContext('() => Math.random()');
const draw = () => [
  nodeCrypto.randomUUID(), nodeCrypto.randomInt(2 ** 47), web.randomUUID(), Math.random(),
  inContext(), nodeCrypto.randomBytes(16).toString('hex'), nodeCrypto.randomUUIDv7().slice(-12),
  web.getRandomValues(new BigUint64Array(1)), nodeCrypto.createECDH('prime256v1').generateKeys('hex'),
].join(' ');
";
const RUBY: &str = "
require 'securerandom'
require 'openssl.so'
OWN = Random.new
def draw = [
  rand, Random.rand, OWN.rand, Random.new.rand, [*1..30].shuffle.join('-'), SecureRandom.hex,
  OpenSSL::Random.random_bytes(16).unpack1('H*')
].join(' ')
";
const BASH: &str = "draw() { echo $RANDOM-$RANDOM-$RANDOM-$RANDOM; }\n";

#[track_caller]
fn assert_all_differ(lines: &[String]) {
    let words: Vec<_> = lines.iter().flat_map(|line| line.split_whitespace()).collect();
    assert!(words.len() >= lines.len(), "{lines:?}");
    assert_eq!(words.iter().collect::<HashSet<_>>().len(), words.len(), "{lines:#?}");
}

#[track_caller]
fn print(sandbox: &Sandbox, code: &str) -> String {
    succeeded(cell(sandbox, code)).stdout
}

/// What `ask` gets from two copies of the sandbox, and then from the sandbox itself.
fn in_copies(original: &Sandbox, ask: impl Fn(&Sandbox) -> String) -> [String; 3] {
    let checkpoint = original.checkpoint().unwrap();
    [ask(&checkpoint.start().unwrap()), ask(&checkpoint.start().unwrap()), ask(original)]
}

/// Starts a program that replies to each line, and gets one reply before the fork.
fn answers_in_copies(image: &str, command: &[&str], source: &str) -> [String; 3] {
    let original = EXECUTOR.sandbox(SandboxSpec::new(image).file("program", source)).unwrap();
    let process = original.spawn(Job::exec(command.iter().copied().chain(["program"]))).unwrap();
    let ask = |sandbox: &Sandbox| {
        let own = sandbox.process(process.id()).unwrap();
        // Output from before the copying may be read again.
        let mark = format!("{}\n", sandbox.id());
        own.write(mark.as_bytes()).unwrap();
        read_until(&own, &mark).lines().last().unwrap().replace(mark.trim_end(), "")
    };
    process.write(b"first\n").unwrap();
    read_until(&process, "first\n");
    in_copies(&original, ask)
}

#[test]
fn clones_of_a_snapshot_draw_different_numbers() {
    for (language, code) in [
        ("javascript", format!("{JAVASCRIPT}console.log(draw())")),
        ("ruby", format!("{RUBY}puts draw")),
        ("bash", format!("{BASH}draw")),
    ] {
        assert_all_differ(&[(); 2].map(|()| output(job(language, &code))));
    }
}

#[test]
fn javascript_cells_in_copies_draw_different_numbers() {
    let original = sandbox("javascript");
    print(&original, &format!("{JAVASCRIPT}draw()"));
    assert_all_differ(&in_copies(&original, |it| print(it, "console.log(draw())")));
}

#[test]
fn ruby_cells_in_copies_draw_different_numbers_unless_they_chose_a_seed() {
    let original = sandbox("ruby");
    print(&original, &format!("{RUBY}draw"));
    assert_all_differ(&in_copies(&original, |it| print(it, "puts draw")));

    print(&original, "srand(1); seeded = Random.new(1); nil");
    let drawn = in_copies(&original, |it| print(it, "p [rand(1000), seeded.rand(1000)]"));
    assert_eq!(drawn, ["[37, 37]\n"; 3]);
}

#[test]
#[ignore = "starts interpreters cold"]
fn a_node_command_and_its_worker_draw_different_numbers_in_copies() {
    let source = format!(
        "{JAVASCRIPT}
        const {{ parentPort, Worker }} = require('node:worker_threads');
        if (parentPort) {{
          parentPort.on('message', (line) => parentPort.postMessage(`${{draw()}} ${{line}}`));
        }} else {{
          const worker = new Worker(__filename).on('message', (it) => console.log(draw(), it));
          require('node:readline').createInterface(process.stdin)
            .on('line', (line) => worker.postMessage(line));
        }}"
    );
    assert_all_differ(&answers_in_copies("javascript", &["node"], &source));
}

#[test]
#[ignore = "starts interpreters cold"]
fn a_node_command_keeps_the_seed_that_it_chose() {
    let source = "require('node:readline').createInterface(process.stdin)
        .on('line', (line) => console.log(Math.random(), line));";
    let [first, rest @ ..] = answers_in_copies("javascript", &["node", "--random-seed=1"], source);
    assert!(first.starts_with("0.") && rest.iter().all(|it| *it == first), "{first} {rest:?}");
}

#[test]
#[ignore = "starts interpreters cold"]
fn a_thread_of_a_ruby_command_draws_different_numbers_in_copies() {
    let source = format!("{RUBY}Thread.new {{ puts \"#{{draw}} #{{$_}}\" while gets }}.join");
    assert_all_differ(&answers_in_copies("ruby", &["ruby"], &source));
}

#[test]
#[ignore = "starts interpreters cold"]
fn a_thread_of_a_python_command_draws_different_numbers_in_copies() {
    let source = "
import _ssl, random, sys, threading
def serve():
    for line in sys.stdin: print(random.random(), _ssl.RAND_bytes(16).hex(), line, end='')
threading.Thread(target=serve).start()";
    // Renewing must not import a project's module that has a standard name.
    let command = ["sh", "-c", "echo 'exit(1)' >struct.py; exec python3 $0"];
    assert_all_differ(&answers_in_copies("python", &command, source));
}

#[test]
#[ignore = "starts processes"]
fn bash_draws_different_numbers_in_copies_unless_it_chose_a_seed() {
    let serve = "while read -r line; do echo $RANDOM-$RANDOM-$RANDOM-$RANDOM $line; done";
    let in_subshell = format!("RANDOM=1; cat | {serve}");
    let interactive = ["sh", "-c", "exec bash -i $0 2>/dev/null"];
    for (command, source) in [(&["bash"][..], &*in_subshell), (&interactive, serve)] {
        assert_all_differ(&answers_in_copies("bash", command, source));
    }
    let seeded = answers_in_copies("bash", &["bash"], &format!("RANDOM=1; {serve}"));
    let second = output(job("bash", &format!("{BASH}RANDOM=1; draw >/dev/null; draw")));
    assert_eq!(seeded.each_ref().map(|it| it.trim()), [second.trim(); 3]);
}
