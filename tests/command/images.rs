//! Images that start from a directory or a tar file, and pruning. Each test has a store of its own.

use std::fs;
use std::process::Command;

use oncevm_test_support::tiny;
use tempfile::TempDir;

use crate::support::*;

/// Fills `root/` with a few of the host's programs.
const MAKE_ROOT: &str = r#"set -e
mkdir -p root/opt
echo old > root/opt/old
for program in sh cat chmod chown id ln rm stat truncate; do
    cp --parents -L "/bin/$program" $(ldd "/bin/$program" | grep -o '/[^ ]*') root
done"#;

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Fixture {
        let fixture = Fixture(TempDir::new().unwrap());
        fixture.shell(MAKE_ROOT);
        tiny::store(&fixture.0.path().join("store"));
        fixture
    }

    fn shell(&self, script: &str) {
        succeed(Command::new("sh").args(["-c", script]).current_dir(self.0.path()));
    }

    fn call_in(&self, store: &str, arguments: &[&str]) -> Finished {
        finish(oncevm(arguments).current_dir(self.0.path()).env("ONCEVM_HOME", store), "")
    }

    fn call(&self, arguments: &[&str]) -> Finished {
        self.call_in("store", arguments)
    }

    /// Builds the image "demo" without its snapshot.
    fn build(&self, body: &str) -> Finished {
        let recipe = format!("format = 1\nname = 'demo'\n{body}");
        fs::write(self.0.path().join("demo.toml"), recipe).unwrap();
        self.call(&["image", "build", "--no-snapshot", "demo.toml"])
    }
}

#[test]
fn an_image_from_a_directory_follows_it_and_can_be_exported() {
    let fixture = Fixture::new();
    let body = "root.from.folder = 'root'\nmachine.user = [0, 0]";
    let first = fixture.build(body);
    assert!(first.stderr.contains("Packing the root disk...\n"), "{first:?}");
    fixture.build(body).assert(0, &first.stdout);
    fixture.shell("echo new > root/opt/old");
    let second = fixture.build(body);
    assert!(second.code == 0 && second.stdout != first.stdout, "{second:?}");
    fixture.call(&["image", "build", "--no-snapshot", "demo"]).assert(0, &second.stdout);
    fixture
        .call(&["image", "build", "--no-snapshot", "--fresh", "demo"])
        .assert_refused("only from its recipe's file");

    assert_eq!(fixture.call(&["image", "export", "demo", "demo.tar"]).code, 0);
    fixture.shell("rm -r root");
    fixture.call_in("other", &["image", "import", "demo.tar"]).assert(0, &second.stdout);
    let imported = fixture.call_in("other", &["image", "inspect", "demo"]).json();
    assert_eq!(imported["recipe"]["env"]["HOME"], "/root");
}

#[test]
fn prune_says_what_it_frees_and_keeps_this_releases_kernel() {
    let fixture = Fixture::new();
    fixture.shell(
        "cd store/kernels && mkdir other && head -c 3M /dev/urandom > other/vmlinux && \
         sync other/vmlinux && touch -d '3 days ago' *",
    );
    fixture.call(&["image", "prune"]).assert(0, "Freed 0 MiB\n");
    let line = "kernel        3 MiB  kernels/other\n";
    fixture
        .call(&["image", "prune", "--days", "2", "--dry-run"])
        .assert(0, &format!("{line}Would free 3 MiB\n"));
    fixture.call(&["image", "prune", "--days", "2"]).assert(0, &format!("{line}Freed 3 MiB\n"));
    assert_eq!(fs::read_dir(fixture.0.path().join("store/kernels")).unwrap().count(), 1);
}

#[test]
#[ignore = "boots an image"]
fn build_steps_run_as_root_of_a_vm_and_the_image_as_its_user() {
    let fixture = Fixture::new();
    fixture.shell(
        "mkdir -m 700 own && tar -C root --owner=0 --group=0 -cf root.tar . && \
         tar --owner=501 -rf root.tar own",
    );
    let recipe = |script: &str| {
        format!(
            "root.from.tar = 'root.tar'\nmachine.user = [501, 20]\nenv.WORD = 'hello'\n\
             root.steps = [['rm', '/opt/old'], ['sh', '-c', {script:?}]]\n\
             [language]\nextensions = ['sh']\ncommand = ['sh', 'main.sh']"
        )
    };
    fixture.build(&recipe("echo the last words; exit 3")).assert_refused("the last words");
    fixture
        .build(&recipe("truncate -s 9G /opt/larger-than-the-disk"))
        .assert_refused("changes are too large");

    let built = fixture.build(&recipe(
        "echo $WORD $(id -u) > /opt/made; ln -s made /opt/link; : > x; \
         chown 70000:8 /bin/id; chmod 6755 /bin/id; chown 9 /bin/rm; ln /opt/made /same",
    ));
    assert_eq!(built.code, 0, "{built:?}");
    let check = "cat /opt/link; echo /opt/* *; id -ru; id -rg; echo mine > /own/file; cat /own/file; \
        id -u; id -g; stat -c '%u %h' /bin/rm /same";
    fixture
        .call(&["run", "demo", "-c", check])
        .assert(0, "hello 0\n/opt/link /opt/made main.sh\n501\n20\nmine\n70000\n8\n9 1\n0 2\n");
}

#[test]
#[ignore = "boots an image"]
fn without_user_namespaces_a_root_is_prepared_in_a_vm() {
    let fixture = Fixture::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/image/tests/builds/make-mirror.sh");
    fixture.shell(&format!("mkdir mirror && sh {script:?} mirror 1"));
    let recipe = "format = 1\nname = 'demo'\nenv.WORD = 'hidden'\n\
        root.prepare = [['sh', '-c', 'echo $(id -u) $HOME $WORD $(stat -c %Y /release) >/opt/made']]";
    fs::write(fixture.0.path().join("demo.toml"), recipe).unwrap();
    // This limit belongs to the new namespace, not to the host.
    let mut command = Command::new("unshare");
    let refuse = "echo 0 >/proc/sys/user/max_user_namespaces && exec \"$@\"";
    command.args([
        "--map-root-user",
        "sh",
        "-c",
        refuse,
        "sh",
        "setpriv",
        "--bounding-set=-all",
        ONCEVM,
    ]);
    command.args(["image", "build", "--no-snapshot", "demo.toml"]).current_dir(fixture.0.path());
    let mirror = fixture.0.path().join("mirror");
    command.env("ONCEVM_DEBIAN_MIRROR", format!("file://{}/debian", mirror.display()));
    let built = finish(
        command
            .env("ONCEVM_DEBIAN_KEYRING", mirror.join("keyring.gpg"))
            .env("ONCEVM_HOME", "store"),
        "",
    );
    assert!(built.code == 0 && built.stderr.contains("Preparing the root in a VM"), "{built:?}");
    fixture.shell("fsck.erofs --extract=made store/disks/*");
    let made = fs::read_to_string(fixture.0.path().join("made/opt/made")).unwrap();
    assert_eq!(made, "0 /home/user 1704067200\n");
}
