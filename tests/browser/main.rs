//! The browser image. `make browser` runs these, since it takes long to build and to start.

use std::fs;
use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use flate2::read::ZlibDecoder;
use oncevm_executor::{Egress, Executor, Grant, Job, Status};
use oncevm_test_support::mock::OneServer;
use oncevm_test_support::mock::{Mock, reply};
use oncevm_test_support::server::{Server, clean_command};
use serde_json::{Value, json};

/// Red, until its script has heard from the server.
const PAGE: &str = "<body bgcolor=red><h1>Before</h1><input><button onclick=ask()>Ask</button>
<script>async function ask() {
    const words = document.querySelector('input').value;
    document.body.innerHTML = `<h2>${await (await fetch('/echo?' + words)).text()}</h2>`;
    document.body.bgColor = 'lime';
}</script>";

const DRIVE: &str = "
import browser
def handler(word):
    page = browser.open('http://page.test/', timeout=300)
    page.screenshot('before.png')
    page.type('input', word)
    page.click('button')
    text = page.text('h2')
    page.screenshot('after.png')
    return [page.status, text]";

const TRY_TO_OPEN: &str = "
import browser
def handler(url):
    page = browser.open(timeout=300)
    draws = page.evaluate('Math.random()')
    try: page.goto(url)
    except browser.BrowserError as error: return [draws, str(error)]";

fn executor(server: SocketAddr) -> Executor {
    Executor::builder()
        .grant("web", Grant::egress(Egress::to(["page.test"]).unwrap()))
        .grant("db", Grant::function(|_| Ok(Value::Null)))
        .network(OneServer(server))
        .start()
        .unwrap()
}

fn job(code: &str, input: &str) -> Job {
    Job::new("browser", code).inputs(input.into()).wall_time(Duration::from_secs(600))
}

/// No filter of PNG changes the first pixel.
fn first_pixel(png: &[u8]) -> [u8; 3] {
    let data = png.windows(4).position(|name| name == b"IDAT").unwrap() + 4;
    let mut row = [0; 4];
    ZlibDecoder::new(&png[data..]).read_exact(&mut row).unwrap();
    [row[1], row[2], row[3]]
}

#[test]
fn a_screenshot_shows_what_a_pages_script_did() {
    let server = Mock::start(|request, stream| match request.strip_prefix("GET /echo?") {
        Some(rest) => reply(stream, "200 OK", rest.split(' ').next().unwrap().to_uppercase()),
        None => reply(stream, "200 OK\r\nContent-Type: text/html", PAGE),
    });
    let run = executor(server.address).run(job(DRIVE, "after").grants(["web"]).diff()).unwrap();
    assert_eq!((run.status, &run.result), (Status::Ok, &Some(json!([200, "AFTER"]))), "{run:?}");
    let [after, before] = &run.changes.unwrap().list[..] else { panic!("the profile shows") };
    let [before, after] = [before, after].map(|change| change.content.as_deref().unwrap());
    assert_eq!([before, after].map(first_pixel), [[255, 0, 0], [0, 255, 0]]);
    fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/screenshot.png"), after).unwrap();
}

#[test]
fn it_reaches_only_what_egress_grants_and_clones_draw_their_own_numbers() {
    let (listener, (heard, hellos)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let executor = executor(listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut hello = [0; 43];
            let _ = stream.read_exact(&mut hello).map(|()| heard.send(hello));
        }
    });
    let open = |url: &str, grants: &[&str]| {
        let run = executor.run(job(TRY_TO_OPEN, url).grants(grants.iter().copied())).unwrap();
        let result = run.result.clone().unwrap_or_else(|| panic!("{run:?}"));
        serde_json::from_value::<(f64, String)>(result).unwrap_or_else(|_| panic!("{run:?}"))
    };
    assert!(open("https://page.test/", &[]).1.contains("this run has no egress grant"));
    assert!(open("https://other.test/", &["web"]).1.contains("no grant allows that host"));
    assert!(hellos.try_recv().is_err());
    let refusal = executor.run(job(TRY_TO_OPEN, "").grants(["db"])).unwrap_err().to_string();
    assert!(refusal.contains("takes only egress"), "{refusal}");

    let [first, second] = [(); 2].map(|()| {
        let number = open("https://page.test/", &["web"]).0;
        // The random bytes of TLS's ClientHello.
        (number, hellos.try_iter().map(|hello| hello[11..].to_vec()).collect::<Vec<_>>())
    });
    assert_ne!(first.0, second.0);
    assert!(!second.1.is_empty() && second.1.iter().all(|random| !first.1.contains(random)));
}

#[test]
fn playwright_attaches_through_the_service() {
    let server =
        Server::start(&mut clean_command(env!("CARGO_BIN_EXE_oncevm")), "pools.browser = 1");
    server.wait_until_ready();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/attach.js");
    let mut node = Command::new("node");
    let output = node.args([script, &format!("http://{}", server.address)]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "42\n", "{output:?}");
}
