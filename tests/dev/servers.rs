//! The servers on loopback that a sandbox takes for the internet.

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{env, fs, io, thread};

use oncevm_executor::{Network, Sandbox};
use oncevm_test_support::mock::{Mock, reply};

/// Every name has a public address, and the port chooses the server.
#[derive(Clone, Default)]
pub(crate) struct Internet(Arc<Mutex<BTreeMap<u16, SocketAddr>>>);

impl Network for Internet {
    fn resolve(&self, _: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![([1, 1, 1, 1], port).into()])
    }

    fn connect(&self, address: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        let server = self.0.lock().unwrap().get(&address.port()).copied();
        TcpStream::connect(server.ok_or(io::ErrorKind::ConnectionRefused)?)
    }
}

impl Internet {
    /// With Debian's archive, a Python index and an npm registry.
    pub(crate) fn new() -> Self {
        let npm = env::var("npm_config_registry").expect("run scripts/dev-machine");
        let npm = npm.trim_start_matches("http://").parse().unwrap();
        Self(Arc::new(Mutex::new([(80, Mock::start(serve_file).address), (4873, npm)].into())))
    }

    /// Serves the repositories in `directory` with Git's own protocol, and takes pushes.
    pub(crate) fn serve_git(&self, directory: &Path) {
        let base = format!("--base-path={}", directory.display());
        self.listen(9418, move |stream| {
            let mut daemon = Command::new("git");
            daemon.args(["daemon", "--inetd", "--export-all", "--enable=receive-pack", &base]);
            daemon.stdin(OwnedFd::from(stream.try_clone()?)).stdout(OwnedFd::from(stream));
            daemon.status().map(drop)
        });
    }

    /// Makes a server in a sandbox answer at `port` of every name.
    pub(crate) fn publish(&self, port: u16, sandbox: Weak<Sandbox>, inner_port: u16) {
        self.listen(port, move |stream| {
            let sandbox = sandbox.upgrade().ok_or(io::ErrorKind::NotConnected)?;
            let inner = sandbox.connect(inner_port).map_err(io::Error::other)?;
            thread::scope(|scope| {
                scope.spawn(|| {
                    let _ = io::copy(&mut &stream, &mut &inner);
                    inner.end_writing();
                });
                let _ = io::copy(&mut &inner, &mut &stream);
                stream.shutdown(Shutdown::Both)
            })
        });
    }

    fn listen(
        &self,
        port: u16,
        serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) {
        let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
        self.0.lock().unwrap().insert(port, listener.local_addr().unwrap());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
    }
}

/// A directory that `scripts/dev-machine` has filled.
pub(crate) fn directory(variable: &str) -> PathBuf {
    env::var_os(variable).expect("run scripts/dev-machine").into()
}

fn serve_file(request: &str, stream: &TcpStream) {
    let path = request.split(' ').nth(1).unwrap_or_default();
    let request = request.to_lowercase();
    let host = request.lines().find_map(|line| line.strip_prefix("host: ")).unwrap_or_default();
    let wheels = directory("ONCEVM_DEV_PACKAGES").join("wheels");
    let (kind, body) = match (path.strip_prefix("/simple/"), path.strip_prefix("/wheels/")) {
        (Some(project), _) => ("text/html", Ok(index_page(&wheels, project.trim_end_matches('/')))),
        (_, Some(name)) => ("application/octet-stream", fs::read(wheels.join(name))),
        _ => {
            let file = directory("ONCEVM_DEV_WWW").join(format!("{host}{path}"));
            ("application/octet-stream", fs::read(file))
        }
    };
    let status = if body.is_ok() { "200 OK" } else { "404 Not Found" };
    let head = format!("{status}\r\nContent-Type: {kind}\r\nConnection: close");
    reply(stream, &head, body.unwrap_or_default());
}

fn index_page(wheels: &Path, project: &str) -> Vec<u8> {
    let prefix = format!("{}-", project.replace('-', "_"));
    let names =
        fs::read_dir(wheels).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let names = names.filter(|name| name.to_lowercase().starts_with(&prefix));
    String::from_iter(names.map(|name| format!("<a href=\"/wheels/{name}\">{name}</a>\n"))).into()
}
