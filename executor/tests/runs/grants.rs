//! Grants, used by real guests. `grants/tests` has their rules.

use std::io::{Read, Write};
use std::net::SocketAddr;

use oncevm_executor::{
    Builder, Egress, Executor, Grant, Job, Quota, SandboxSpec, Status, Upstream,
};
use oncevm_test_support::mock::{Mock, OneServer, reply};
use oncevm_test_support::registry::with_registries;
use serde_json::json;

use crate::support::*;

fn with_functions() -> Builder {
    let query = Grant::function(|call| match call.arguments["n"].as_i64() {
        Some(0) => panic!("on purpose"),
        Some(n) => Ok(json!({"rows": n * 2, "word": "é"})),
        None => Err("n is missing".into()),
    });
    let whoami = Grant::function(|call| Ok(json!(call.holder.sandbox)));
    Executor::builder().grant("db.query", query).grant("whoami", whoami.max_uses(1))
}

fn with_egress(server: SocketAddr) -> Executor {
    let api = Upstream::new("http://api.test").and_then(|it| it.allow("POST", "/*")).unwrap();
    let web = Grant::egress(Egress::to(["index.test"]).unwrap());
    let builder = Executor::builder().grant("web", web).grant("my-api", Grant::upstream(api));
    builder.network(OneServer(server)).start().unwrap()
}

#[track_caller]
fn prints(executor: &Executor, job: Job) -> String {
    succeeded(executor.run(job).unwrap()).stdout
}

#[test]
fn a_function_is_called_only_with_its_grant_and_its_failures_are_exceptions() {
    let builder = with_functions().tenant("a", Quota::new().grants(["db.query"]));
    let executor = builder.tenant("b", Quota::new()).share_snapshots(true).start().unwrap();
    let job = python(
        "import oncevm
for name, n in ('db.query', 21), ('db.query', None), ('db.query', 0), ('whoami', 1):
    try: print(oncevm.call(name, {'n': n}))
    except oncevm.CallError as error: print(error)",
    );
    let granted = job.clone().grants(["DB.query"]);
    let expected = "{'rows': 42, 'word': 'é'}\ndb.query: n is missing\ndb.query: the function panicked\n\
                    whoami: there is no function named whoami among the grants\n";
    assert_eq!(prints(&executor, granted.clone().tenant("a")), expected);
    assert_eq!(prints(&executor, job.tenant("a")).matches("this run has no grants").count(), 4);
    for tenant in ["b", "unknown"] {
        assert_refused(
            executor.run(granted.clone().tenant(tenant)),
            "this tenant has none named \"db.query\"",
        );
    }
    let knock = "import _socket as s; print(s.socket().connect_ex(('127.0.0.1', 7879)))";
    assert_eq!(prints(&executor, python(knock)), "111\n");
}

#[test]
fn python_calls_of_any_size_get_their_own_answers_in_threads_and_after_a_fork() {
    let repeat = Grant::function(|call| {
        let (text, times) =
            (call.arguments[0].as_str().unwrap(), call.arguments[1].as_u64().unwrap());
        Ok(json!(text.repeat(times as usize)))
    });
    let executor = Executor::builder().grant("repeat", repeat).start().unwrap();
    let job = python(
        "import oncevm, os, threading
def check(text, times=1):
    for _ in range(2): assert oncevm.call('repeat', [text, times]) == text * times
check('a'), check('b', 200_000), check('c' * 20_000), check('d')
child = os.fork()
if not child: check('e'), os._exit(0)
threads = [threading.Thread(target=check, args=[name]) for name in 'fgh']
[it.start() for it in threads], [it.join() for it in threads]
print(os.waitpid(child, 0)[1])",
    );
    let run = succeeded(executor.run(job.grants(["repeat"])).unwrap());
    assert_eq!((&*run.stdout, &*run.stderr), ("0\n", ""));
}

#[test]
#[ignore = "starts programs, and compiles Go"]
fn every_language_calls_in_one_line() {
    let executor = with_functions().start().unwrap();
    let javascript = "import oncevm from 'oncevm';
        console.log((await oncevm.call('db.query', {n: 21})).rows);
        await oncevm.call('db.query', {}).catch((error) => console.log(error.message));";
    let ruby = "require 'oncevm'; puts Oncevm.call('db.query', {n: 21})['rows']
        begin; Oncevm.call('db.query'); rescue Oncevm::CallError => e; puts e.message; end";
    let bash = r#"oncevm call db.query '{"n": 21}' | jq .rows; ! oncevm call db.query 2>&1"#;
    let go = r#"package main
        import ("fmt"; "oncevm")
        func main() {
            var result struct{ Rows int }
            oncevm.Call("db.query", map[string]int{"n": 21}, &result)
            fmt.Println(result.Rows)
            fmt.Println(oncevm.Call("db.query", nil, nil))
        }"#;
    for (language, code) in [("js", javascript), ("ruby", ruby), ("bash", bash), ("go", go)] {
        let output = prints(&executor, job(language, code).grants(["db.query"]));
        assert_eq!(output.replace("oncevm: ", ""), "42\ndb.query: n is missing\n", "{language}");
    }
}

#[test]
#[ignore = "starts programs"]
fn curl_moves_megabytes_through_the_proxy_and_an_upstream() {
    let mock = Mock::start(|request, stream| match request.split_once("\r\n\r\n").unwrap() {
        (_, "") => reply(stream, "200 OK", "0123456789".repeat(200_000)),
        (_, body) => reply(stream, "200 OK", body),
    });
    let script = r#"set -e
        curl -sS http://index.test/ >first
        curl -sS --proxytunnel http://index.test/ | cmp - first
        curl -sS --data-binary @first "$ONCEVM_URL_MY_API/echo" | cmp - first
        wc -c <first
        curl -sS http://other.test/"#;
    let output = prints(&with_egress(mock.address), job("bash", script).grants(["web", "my-api"]));
    assert_eq!(output, "2000000\n{\"error\":\"no grant allows other.test:80\"}");
}

#[test]
#[ignore = "opens many connections"]
fn a_65th_connection_waits_for_another_to_end() {
    let program = "import select, socket
all = []
for _ in range(65):
    all.append(socket.create_connection(('127.0.0.1', 7879)))
    all[-1].sendall(b'POST ') # The host does not hear of a silent one.
all[-1].sendall(b'/call/whoami HTTP/1.0\\r\\n\\r\\n')
print(select.select(all, [], [], 5)[0])
all[0].close()
print(all[-1].makefile().readline())";
    let job = python(program).grants(["whoami"]);
    assert_eq!(prints(&with_functions().start().unwrap(), job), "[]\nHTTP/1.1 200 OK\n\n");
}

#[test]
#[ignore = "runs pip"]
fn pip_installs_from_an_index_only_with_a_grant() {
    with_registries(|address| {
        let executor = with_egress(address.trim_start_matches("http://").parse().unwrap());
        let script =
            "pip install -q -i http://index.test/simple/ --trusted-host index.test words==1.0
                      python3 -c 'import words; print(words.HELLO)'";
        let job = command("python", ["sh", "-ec", script]);
        assert_eq!(prints(&executor, job.clone().grants(["web"])), "hello 1.0\n");
        let without = executor.run(job).unwrap();
        assert!(without.status == Status::Error && without.stderr.contains("no network"));
    });
}

#[test]
#[ignore = "starts programs, and saves a VM"]
fn a_sandbox_and_each_copy_have_grants_of_their_own_and_ports() {
    let executor = with_functions().start().unwrap();
    let sandbox = executor.sandbox(SandboxSpec::new("python").grants(["whoami"])).unwrap();
    let serve = "import oncevm, socket
server = socket.create_server(('127.0.0.1', 8000))
print(flush=True)
while True:
    with server.accept()[0] as client:
        try: answer = oncevm.call(client.makefile().read())
        except oncevm.CallError as error: answer = str(error)
        client.sendall(answer.encode())";
    assert_refused(sandbox.connect(80), "nothing listens on port 80");
    let server = sandbox.spawn(Job::exec(["python3", "-c", serve])).unwrap();
    assert_eq!(server.read(LONG_TIMEOUT).unwrap().stdout, b"\n");
    let ask = |sandbox: &oncevm_executor::Sandbox| {
        let (mut port, mut answer) = (sandbox.connect(8000).unwrap(), String::new());
        port.write_all(b"whoami").unwrap();
        port.end_writing();
        port.read_to_string(&mut answer).map(|_| answer).unwrap()
    };
    assert_eq!(ask(&sandbox), sandbox.id());
    let copy = sandbox.fork().unwrap();
    assert_eq!(ask(&copy), copy.id());
    assert_eq!(ask(&sandbox), "whoami: the grant whoami has had its 1 uses");
    assert!(sandbox.run(Job::exec(["true"]).grants(["db.query"])).is_err());
}
