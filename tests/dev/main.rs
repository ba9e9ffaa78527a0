//! The dev image, used as a coding agent would. `make dev-machine` runs these, since they take long.

mod servers;

use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oncevm_executor::{Ceilings, Egress, Executor, Grant, Job, Sandbox, SandboxSpec, Status};
use oncevm_test_support::succeed;
use serde_json::json;
use tempfile::TempDir;

use self::servers::{Internet, directory};

const TIMEOUT: Duration = Duration::from_secs(3 * 3600);

struct Machine {
    sandbox: Arc<Sandbox>,
    internet: Internet,
    /// Holds the repositories that the Git server has.
    host: TempDir,
    _executor: Executor,
}

impl Machine {
    fn start() -> Self {
        let (internet, host, mut ceilings) =
            (Internet::new(), TempDir::new().unwrap(), Ceilings::default());
        internet.serve_git(host.path());
        [ceilings.time_ms, ceilings.lifetime_ms] = [TIMEOUT.as_millis() as u64; 2];
        let egress =
            Egress::to(["*", "git.test:9418", "npm.test:4873", "db.test:22", "db.test:5432"]);
        let executor = Executor::builder()
            .grant("web", Grant::egress(egress.unwrap()).max_uses(10_000))
            .grant(
                "double",
                Grant::function(|call| Ok(json!(call.arguments.as_i64().unwrap() * 2))),
            )
            .network(internet.clone())
            .ceilings(ceilings)
            .memory_mib(u64::MAX)
            .start()
            .unwrap();
        let spec = SandboxSpec::new("dev")
            .grants(["web", "double"])
            .lifetime(TIMEOUT)
            .env("PIP_INDEX_URL", "http://pypi.test/simple")
            .env("PIP_TRUSTED_HOST", "pypi.test")
            .env("UV_DEFAULT_INDEX", "http://pypi.test/simple")
            .env("npm_config_registry", "http://npm.test:4873")
            .env("npm_config_replace_registry_host", "always")
            .env("npm_config_audit", "false");
        Self {
            sandbox: executor.sandbox(spec).unwrap().into(),
            internet,
            host,
            _executor: executor,
        }
    }

    /// Runs a command line in a directory of the workspace, and returns its standard output.
    #[track_caller]
    fn bash(&self, cwd: &str, line: &str) -> String {
        let (job, started) = (Job::exec(["bash", "-eo", "pipefail", "-c", line]), Instant::now());
        let run = self.sandbox.run(job.cwd(cwd).wall_time(TIMEOUT)).unwrap();
        eprintln!("{:4} s  {line}", started.elapsed().as_secs());
        assert_eq!(run.status, Status::Ok, "{:?}\n{}\n{}", run.error, run.stdout, run.stderr);
        run.stdout
    }

    fn on_host(&self, line: &str) -> String {
        succeed(Command::new("sh").args(["-ec", line]).current_dir(self.host.path()))
    }

    /// Makes a repository of a release's archive on the host, and clones it as `project`.
    fn clone_release(&self, archive: &Path, ignored: &str) {
        self.on_host(&format!(
            "mkdir project && cd project && tar -xf {archive:?} --strip-components 1 --no-same-owner
            printf '%s\\n' {ignored} >.gitignore && git init -q -b main && git add -A
            git -c user.name=test -c user.email=test@example.com commit -qm Release"
        ));
        self.bash(".", "git clone -q git://git.test/project");
        self.sandbox.reset_diff().unwrap();
    }

    /// Starts a server, waits until it prints `ready`, and fetches a page from the host.
    fn serve_and_fetch(&self, line: &str, ready: &str, port: u16, path: &str) -> String {
        let job = Job::exec(["bash", "-c", &format!("{line} 2>&1")]).cwd("project");
        let (server, mut log) = (self.sandbox.spawn(job).unwrap(), String::new());
        while !log.contains(ready) {
            let output = server.read(TIMEOUT).unwrap();
            log += &String::from_utf8_lossy(&output.stdout);
            assert!(!output.has_ended(), "{log}");
        }
        let (mut connection, mut page) = (self.sandbox.connect(port).unwrap(), String::new());
        write!(connection, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
        connection.read_to_string(&mut page).unwrap();
        page
    }

    /// Commits and pushes. The sandbox's patch must give the host the same tree as that commit.
    fn commit_and_check_patch(&self) {
        self.bash("project", "git add -A && git commit -qm Edit && git push -q origin HEAD:edited");
        let patch = self.sandbox.patch_of("project").unwrap();
        std::fs::write(self.host.path().join("patch"), patch).unwrap();
        let changed = self.on_host(
            "cd project && git apply --index ../patch && git diff --cached --exit-code edited
            git diff --cached --name-only",
        );
        assert!(!changed.is_empty());
    }
}

#[test]
fn a_node_project() {
    let machine = Machine::start();
    let archive = directory("ONCEVM_DEV_PACKAGES").join("npm/minimist-1.2.8.tgz");
    machine.clone_release(&archive, "node_modules package-lock.json dist coverage .nyc_output");
    machine.bash("project", "npm install");
    machine.bash("project", "npm install -g vite");
    machine.bash(
        "project",
        r#"sed -i "s/'use strict';/&\n\n\/\/ Edited./" index.js
        echo '<h1>Arguments</h1><script type="module" src="/page.mjs"></script>' >index.html
        echo "import parse from './index.js'; console.log(parse(['-x', '3']));" >page.mjs
        echo 'export default { build: { commonjsOptions: { include: /index.js/ } } }' >vite.config.mjs"#,
    );
    let report = machine.bash("project", "npx tape test/*.js");
    assert!(report.contains("\n# ok\n"), "{report}");
    machine.bash("project", "vite build && grep -q console.log dist/assets/*.js");
    let page = machine.serve_and_fetch("NO_COLOR=1 vite", "Local:", 5173, "/");
    assert!(page.contains("<h1>Arguments</h1>") && page.contains("/@vite/client"), "{page}");
    machine.commit_and_check_patch();
}

#[test]
fn a_node_addon_is_compiled_with_the_images_headers() {
    let machine = Machine::start();
    machine.bash(".", "npm_config_build_from_source=true npm install bufferutil");
    let load = "node -p \"Object.keys(require('./node_modules/bufferutil/build/Release/bufferutil')) + ''\"";
    assert_eq!(machine.bash(".", load), "mask,unmask\n");
}

#[test]
fn a_python_project_with_a_c_extension() {
    let machine = Machine::start();
    let archive = directory("ONCEVM_DEV_PACKAGES").join("wheels/markupsafe-3.0.2.tar.gz");
    machine.clone_release(&archive, ".venv build __pycache__ '*.so' '*.egg-info'");
    machine.bash("project", "python3 -m venv .venv");
    machine.bash("project", ".venv/bin/pip install -e . && uv pip install flask pytest");
    let report = machine.bash("project", ".venv/bin/pytest -q && ls src/markupsafe/*.so");
    assert!(report.contains(" passed") && report.contains("_speedups"), "{report}");
    machine.bash(
        "project",
        r#"sed -i "s/= '9';/= '8';/" src/markupsafe/_speedups.c && uv pip install --reinstall-package markupsafe -e .
        printf '%s\n' 'import flask' 'app = flask.Flask(__name__)' \
            "app.get('/')(lambda: flask.render_template_string('{{ text }}', text=\"it's\"))" >app.py"#,
    );
    let page = machine.serve_and_fetch(".venv/bin/flask run", "Running on", 5000, "/");
    assert!(page.ends_with("it&#38;s"), "{page}");
    machine.commit_and_check_patch();
}

#[test]
fn cells_find_what_pip_installs_and_sudo_keeps_the_grants() {
    let machine = Machine::start();
    let cell = |code| {
        let run = machine.sandbox.run(Job::cell(code).wall_time(TIMEOUT)).unwrap();
        assert_eq!(run.status, Status::Ok, "{run:?}");
        run.result
    };
    cell("import oncevm; n = oncevm.call('double', 21)");
    machine.bash(".", "pip install itsdangerous && uv pip install --system blinker");
    assert_eq!(
        cell("import itsdangerous, blinker\nwho = !whoami\n[n, *who]"),
        Some(json!([42, "user"]))
    );
    let line = "sudo python3 -c 'import itsdangerous' && sudo oncevm call double 4";
    assert_eq!(machine.bash(".", line).trim(), "8");
}

#[test]
fn apt_installs_servers_that_ssh_and_psql_then_reach_by_name() {
    let machine = Machine::start();
    // The copy of the archive's lists may be old.
    machine.bash(".", "sudo apt-get update --error-on=any -o Acquire::Check-Valid-Until=false");
    machine.bash(".", "sudo apt-get install -y --no-install-recommends openssh-server postgresql");
    assert_eq!(
        machine.bash(".", "sudo dpkg --audit; stat -c %U /var/lib/postgresql"),
        "postgres\n"
    );

    machine.bash(
        ".",
        "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519 && cp ~/.ssh/{id_ed25519.pub,authorized_keys}
        sudo mkdir -p /run/sshd; sudo /usr/sbin/sshd -p 2222
        sudo pg_conftool set port 5433; sudo service postgresql start",
    );
    let create = Job::exec(["psql", "-c", "create user app password 'word'"]).user("postgres");
    let run = machine.sandbox.run(create.cwd("/").wall_time(TIMEOUT)).unwrap();
    assert_eq!(run.status, Status::Ok, "{run:?}");
    // On other ports, so that only a connection through the host can reach them.
    for (port, inner_port) in [(22, 2222), (5432, 5433)] {
        machine.internet.publish(port, Arc::downgrade(&machine.sandbox), inner_port);
    }
    assert_eq!(
        machine.bash(".", "ssh -o StrictHostKeyChecking=accept-new db.test whoami"),
        "user\n"
    );
    let query = "psql postgres://app:word@db.test:5432/postgres -Atc 'select 6 * 7'";
    assert_eq!(machine.bash(".", query), "42\n");
}
