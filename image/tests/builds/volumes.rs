//! Volumes from the real clients and local registries. What would run in a VM is only recorded.

use std::cell::RefCell;
use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use oncevm_image::{Changed, Error, Image, Lease, Silent, Volume};
use oncevm_test_support::registry::with_registries;
use serde_json::json;

use crate::support::{Apply, Fixture, fake, mode, request, succeed};

const PYPI: &str = "{ ecosystem = 'pypi', python = '3.8.10', glibc = '2.36' }";
const NPM: &str = "{ ecosystem = 'npm', node = '20.19.2' }";
const GEMS: &str = "{ ecosystem = 'gems', ruby = '3.3.8', provided = { racc = '1.7.3' } }";
const GO: &str = "{ ecosystem = 'go', go = '1.24.4' }";
const LIBRARY: &str = "lib/python3.8/site-packages";

type GuestAction = Box<dyn Fn(Apply) -> io::Result<()>>;

struct VolumeFixture {
    fixture: Fixture,
    image: Image,
    registry: String,
    /// What every guest does.
    act: GuestAction,
    /// For each VM, the arguments after its script, and the files that it was given.
    tasks: RefCell<Vec<(Vec<String>, Vec<String>)>>,
}

/// Runs `test` with the registries, and with an image for `ecosystem`.
fn with_image(ecosystem: &str, test: impl FnOnce(VolumeFixture)) {
    with_registries(|registry| {
        let (fixture, registry) = (Fixture::new(), registry.into());
        let language = format!("[language]\nextensions=['x']\ncommand=['x']\npackages={ecosystem}");
        let (image, act) = (fixture.build("demo", &language), Box::new(|_: Apply| Ok(())));
        test(VolumeFixture { fixture, image, registry, act, tasks: RefCell::default() });
    });
}

impl VolumeFixture {
    fn try_resolve(&self, names: &[&str], file: &str) -> Result<Volume, Error> {
        let guests = fake(|task, apply| {
            assert_eq!(task.image.root_disk(), self.image.root_disk());
            let (dir, place) = task.input.unwrap();
            assert_eq!(place, "/opt/handover");
            self.tasks.borrow_mut().push((task.commands[1][3..].to_vec(), files_in(dir)));
            (self.act)(apply)
        });
        self.fixture.store.volume(&self.image, &request(&self.image, names, file), &guests, &Silent)
    }

    #[track_caller]
    fn resolve(&self, names: &[&str], file: &str) -> Volume {
        self.try_resolve(names, file).unwrap()
    }

    fn is_cached(&self, names: &[&str], file: &str) -> bool {
        let packages = request(&self.image, names, file);
        self.fixture.store.cached_volume(&self.image, &packages).unwrap().is_some()
    }

    #[track_caller]
    fn assert_refused(&self, names: &[&str], file: &str, cause: &str) {
        let error = self.try_resolve(names, file).unwrap_err();
        let message = error.to_string();
        assert!(matches!(error, Error::Packages { .. }) && message.contains(cause), "{message}");
        assert!(!message.contains("://"), "{message}");
        assert_eq!(self.fixture.count("tmp"), 0);
    }

    fn unpack(&self, volume: &Volume) -> PathBuf {
        self.fixture.unpack_disk(volume.disk())
    }

    fn last_task(&self) -> (Vec<String>, Vec<String>) {
        self.tasks.borrow().last().unwrap().clone()
    }
}

fn files_in(dir: &Path) -> Vec<String> {
    let list = succeed(Command::new("find").arg(dir).args(["-type", "f", "-printf", "%P\\n"]));
    let mut files: Vec<_> = list.lines().map(str::to_owned).collect();
    files.sort();
    files
}

fn read(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

pub(crate) fn fetch_text(registry: &str, path: &str) -> String {
    let mut server = TcpStream::connect(registry.trim_start_matches("http://")).unwrap();
    write!(server, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    io::read_to_string(server).unwrap().split_once("\r\n\r\n").unwrap().1.trim().into()
}

fn write_file(apply: Apply, path: &str, mut content: impl Read) -> io::Result<()> {
    apply(path.as_ref(), Changed::File(0o4600, &mut content))
}

#[test]
fn wheels_are_chosen_for_the_guest_and_resolved_once() {
    with_image(PYPI, |fixture| {
        assert!(!fixture.is_cached(&["native"], "GREETER"));
        let volume = fixture.resolve(&["greeter", "native"], "");
        let root = fixture.unpack(&volume);
        let library = root.join(LIBRARY);
        assert_eq!(read(&library, "words.py"), "HELLO = 'hello 1.0'");
        assert_eq!(read(&library, "native.txt"), "2.0");
        assert!(read(&root, "bin/greet").starts_with("#!/usr/bin/env python3\n"));
        assert_eq!(volume.imports(), ["greeter"]);
        assert_eq!(volume.env()["PATH"], "/opt/packages/bin:/usr/local/bin:/usr/bin:/bin");
        // The marker that asks for `legacy` holds for the guest's Python and not for the host's.
        let compiled = ["greeter/__init__.py", "legacy.py", "words.py"];
        assert_eq!(fixture.last_task().1, compiled.map(|file| format!("{LIBRARY}/{file}")));

        let again = fixture.resolve(&["native"], "GREETER");
        assert_eq!((again.disk(), fixture.tasks.borrow().len()), (volume.disk(), 1));
        assert_eq!(fixture.resolve(&["greeter==1.0", "native<3"], "").disk(), volume.disk());
        fs::remove_file(volume.disk()).unwrap();
        assert!(!fixture.is_cached(&["native"], "GREETER"));
    });
}

#[test]
fn a_lock_is_installed_exactly_and_a_constraint_only_bounds() {
    with_image(PYPI, |fixture| {
        let library = |names: &[&str], file: &str| {
            fixture.unpack(&fixture.resolve(names, file)).join(LIBRARY)
        };
        let hash = |name| fetch_text(&fixture.registry, &format!("/hashes/{name}"));
        let lock = |greeter: &str| {
            let words = hash("words").lines().last().unwrap().to_owned();
            let package = |name, version, digest: &str| {
                format!(
                    "[[packages]]\nname='{name}'\nversion='{version}'\nsdist.hashes.sha256='{digest}'\n"
                )
            };
            format!(
                "lock-version='1.0'\n{}{}",
                package("greeter", "1.0", greeter),
                package("words", "2.0", &words)
            )
        };
        // The lock has overridden greeter's `words<2`.
        assert_eq!(read(&library(&[], &lock(&hash("greeter"))), "words.py"), "HELLO = 'hello 2.0'");
        fixture.assert_refused(&[], &lock(&"0".repeat(64)), "Expected sha256 0000");

        assert_eq!(read(&library(&["words"], "-c pins"), "words.py"), "HELLO = 'hello 1.0'");
        assert!(!library(&["legacy"], "-c pins").join("words.py").exists());
    });
}

#[test]
fn a_damaged_volume_counts_as_absent_and_is_made_again() {
    with_image(PYPI, |fixture| {
        let volume = fixture.resolve(&["words"], "");
        let is_cached = || fixture.is_cached(&["words"], "");
        let lookups = fixture.fixture.store.path().join("volumes/by-request");
        let lookup = lookups.join(files_in(&lookups).remove(0));
        for path in [&lookup, &volume.dir().join("manifest.json"), volume.disk()] {
            let intact = fs::read(path).unwrap();
            // In a manifest this changes a variable, and leaves the JSON valid.
            let at = intact.windows(4).position(|it| it == b"/opt").unwrap_or(intact.len() / 2);
            let mut flipped = intact.clone();
            flipped[at] ^= 1;
            fs::remove_file(path).unwrap();
            for damaged in [&intact[..at], &flipped] {
                assert!(!is_cached(), "{path:?}");
                fs::write(path, damaged).unwrap();
            }
            assert!(!is_cached(), "{path:?}");
            assert_eq!(fixture.resolve(&["words"], "").digest(), volume.digest());
            assert!(is_cached() && fs::read(path).unwrap() == intact, "{path:?}");
        }
    });
}

#[test]
fn a_volume_is_removed_with_its_last_owner_unless_it_is_leased() {
    with_image(PYPI, |fixture| {
        let store = &fixture.fixture.store;
        let [common, own] = ["words", "legacy"].map(|name| fixture.resolve(&[name], ""));
        for (volume, owner) in [(&own, "a"), (&common, "a"), (&common, "b"), (&own, "a")] {
            volume.record_owner(owner).unwrap();
        }
        let owned = store.volumes_of("a").unwrap();
        let found = Vec::from_iter(owned.iter().map(|it| (&*it.dir, it.is_shared)));
        assert_eq!(found, [(common.dir(), true), (own.dir(), false)]);

        let snapshot = store.volume_snapshot(&common, "key").for_tenant("b");
        fs::create_dir_all(snapshot.path()).unwrap();
        fs::write(snapshot.path().join("memory"), blake3::hash(b"").as_bytes().repeat(1 << 15))
            .unwrap();
        let size = |owner| store.volumes_of(owner).unwrap()[0].size_bytes;
        assert!(size("a") < size("b"));

        let lease = Lease::hold(own.dir()).unwrap();
        let give_up = |index: usize| store.release_volume(&owned[index], "a").unwrap();
        assert_eq!([0, 1].map(give_up), [true, false]);
        drop(lease);
        assert!(give_up(1) && common.disk().exists() && !own.dir().exists());
        assert_eq!(["a", "b"].map(|owner| store.volumes_of(owner).unwrap().len()), [0, 1]);
        assert_eq!(fixture.fixture.count("volumes/by-request"), 1);
    });
}

#[test]
fn pip_builds_nothing_and_writes_nowhere_else_on_the_host() {
    with_image(PYPI, |fixture| {
        fixture.assert_refused(&["absent"], "", "No matching distribution found for absent");
        fixture.assert_refused(&["linked"], "", "depends on sourced by a path or URL");
        // Its script is named for the canary. Some pips shorten the name, and others must fail.
        if let Err(error) = fixture.try_resolve(&["escaping"], "") {
            assert!(error.to_string().contains("outside"), "{error}");
        }
        let wrong = format!("--hash=sha256:{}", "0".repeat(64));
        fixture.assert_refused(&[], &format!("words==1.0 {wrong}"), "Expected sha256 0000");
        fixture.assert_refused(&[], &format!("sourced==1.0 {wrong}"), "Expected sha256 0000");
        assert!(fixture.tasks.borrow().is_empty());
    });
}

#[test]
fn a_source_distribution_is_built_in_a_guest() {
    with_image(PYPI, |mut fixture| {
        fixture.act = Box::new(|_| Err(io::Error::other("gcc: not found")));
        fixture.assert_refused(&["sourced"], "", "building sourced from source failed in a VM");
        let (arguments, files) = fixture.last_task();
        assert_eq!(arguments, ["backend"]);
        assert!(
            ["source/setup.py", "tools/backend.py"].iter().all(|it| files.contains(&(*it).into()))
        );
    });
}

#[test]
fn a_guest_changes_only_the_volume() {
    with_image(PYPI, |mut fixture| {
        let outside = fixture.fixture.path("bin");
        let target = outside.clone();
        fixture.act = Box::new(move |apply| {
            write_file(apply, "/etc/passwd", io::empty())?;
            write_file(apply, "/opt/handover/made", &b"text"[..])?;
            apply("/opt/handover/tool".as_ref(), Changed::File(0o4755, &mut io::empty()))?;
            apply("/opt/handover/tool".as_ref(), Changed::Owner([5, 6]))?;
            apply("/opt/handover/link".as_ref(), Changed::Symlink(&target))?;
            write_file(apply, "/opt/handover/link/planted", io::empty())
        });
        let volume = fixture.resolve(&["words"], "");
        assert_eq!(crate::support::attributes_on(volume.disk(), "/tool"), "0:0 755");
        let root = fixture.unpack(&volume);
        assert_eq!(mode(root.join("made")), 0o644);
        assert!(!root.join("etc").exists() && !outside.join("planted").exists());

        let deep = format!("/opt/handover{}", "/a".repeat(200));
        fixture.act = Box::new(move |apply| write_file(apply, &deep, io::empty()));
        fixture.assert_refused(&["legacy"], "", "directories deep");
    });
}

#[test]
fn npm_packages_are_unpacked_on_the_host_and_their_scripts_left_to_a_guest() {
    with_image(NPM, |fixture| {
        let volume = fixture.resolve(&["greeter@^1"], r#"{"devDependencies": {"noisy": "1"}}"#);
        let modules = fixture.unpack(&volume).join("node_modules");
        assert!(read(&modules, "@local/words/index.js").contains("1.1.0"));
        assert!(modules.join(".bin/greet").is_file() && modules.join("noisy").is_dir());
        assert!(!modules.join(".package-lock.json").exists());
        assert_eq!(volume.imports(), ["greeter"]);
        assert_eq!(volume.links(), [("/node_modules".into(), "/opt/packages/node_modules".into())]);
        assert!(fixture.tasks.borrow().is_empty());

        fixture.resolve(&["scripted"], "");
        assert_eq!(fixture.last_task().0, ["/opt/packages/node_modules/scripted"]);
        fixture.assert_refused(&["absent"], "", "404");
        fixture.assert_refused(&["cloning"], "", "only a registry's");
        fixture.assert_refused(&["linked"], "", "only a registry's");
    });
}

#[test]
fn an_npm_lock_fixes_versions_and_hashes_but_not_the_registry() {
    with_image(NPM, |fixture| {
        let registry = &fixture.registry;
        let lock = |release: &str| {
            let words = json!({
                "version": "1.0.0",
                "resolved": format!("{registry}/elsewhere/words-1.0.0.tgz"),
                "integrity": fetch_text(registry, &format!("/integrity/@local/words/{release}")),
            });
            let root = json!({"name": "app", "dependencies": {"@local/words": "^1"}});
            json!({"lockfileVersion": 3, "packages": {"": root, "node_modules/@local/words": words}})
        };
        let root = fixture.unpack(&fixture.resolve(&[], &lock("1.0.0").to_string()));
        assert!(read(&root, "node_modules/@local/words/index.js").contains("1.0.0"));
        fixture.assert_refused(&[], &lock("1.1.0").to_string(), "EINTEGRITY");
    });
}

#[test]
fn an_npm_lock_holds_whatever_overrides_and_options_made_it() {
    with_image(NPM, |fixture| {
        let installed = |names: &[&str], packages: serde_json::Value| {
            let lock = json!({"lockfileVersion": 3, "packages": packages}).to_string();
            let root = fixture.unpack(&fixture.resolve(names, &lock));
            let describe = |file: &String| {
                let dir = file.strip_suffix("/package.json")?.replace("node_modules/", "");
                let package: serde_json::Value = serde_json::from_str(&read(&root, file)).unwrap();
                Some(format!("{dir} {}", package["version"].as_str()?))
            };
            Vec::from_iter(files_in(&root).iter().filter_map(describe)).join(", ")
        };
        let overridden = json!({
            "": {"dependencies": {"pinning": "^1"}},
            "node_modules/pinning": {"version": "1.0.0", "dependencies": {"@local/words": "~1.0.0"}},
            "node_modules/@local/words": {"version": "1.1.0"},
        });
        assert_eq!(installed(&[], overridden.clone()), "@local/words 1.1.0, pinning 1.0.0");
        let more = installed(&["noisy"], overridden.clone());
        assert_eq!(more, "@local/words 1.1.0, noisy 1.0.0, pinning 1.0.0");

        let mut aliased = overridden;
        aliased["node_modules/@local/words"] = json!({"name": "picky", "version": "2.0.0"});
        assert_eq!(installed(&[], aliased), "@local/words 2.0.0, pinning 1.0.0");

        // With --legacy-peer-deps, one peer is outside its range and the other is missing.
        let peers = json!({"@local/words": "~1.0.0", "noisy": "1"});
        let legacy = json!({
            "": {"dependencies": {"plugin": "^1", "@local/words": "^1.1"}},
            "node_modules/plugin": {"version": "1.0.0", "peerDependencies": peers},
            "node_modules/@local/words": {"version": "1.1.0"},
        });
        assert_eq!(installed(&[], legacy), "@local/words 1.1.0, plugin 1.0.0");

        let tagged = json!({
            "": {"devDependencies": {"@local/words": "latest"}},
            "node_modules/@local/words": {"version": "1.0.0", "dev": true},
        });
        assert_eq!(installed(&[], tagged.clone()), "@local/words 1.0.0");
        assert_eq!(installed(&["@local/words@1.1"], tagged), "@local/words 1.1.0");
    });
}

#[test]
fn npm_chooses_for_the_guests_node_though_it_is_newer_than_the_hosts() {
    with_image("{ ecosystem = 'npm', node = '95.0.0' }", |fixture| {
        let root = fixture.unpack(&fixture.resolve(&["picky@<4"], ""));
        assert_eq!(read(&root, "node_modules/picky/index.js"), "2.0.0");
    });
}

#[test]
fn gems_are_chosen_for_the_guest_and_reach_it_unopened() {
    with_image(GEMS, |mut fixture| {
        let main_file = "/opt/handover/gems/greeter-1.0/lib/greeter.rb";
        fixture.act = Box::new(move |apply| write_file(apply, main_file, io::empty()));
        let releases = |fixture: &VolumeFixture| -> Vec<String> {
            let files = fixture.last_task().1;
            files.iter().map(|file| file.split_once('-').unwrap().1.to_owned()).collect()
        };
        assert_eq!(fixture.resolve(&["greeter"], "").imports(), ["greeter"]);
        assert_eq!(releases(&fixture), ["words-2.0.gem", "greeter-1.0.gem"]);
        fixture.resolve(&["native"], "");
        assert_eq!(releases(&fixture), ["native-1.0-x86_64-linux.gem"]);
        fixture.resolve(&["early:1.0.pre", "words"], "");
        assert!(releases(&fixture).contains(&"words-2.0.gem".into()), "{:?}", releases(&fixture));
        fixture.resolve(&["greeter", "words:2.1.pre"], "");
        assert_eq!(releases(&fixture), ["words-2.1.pre.gem", "greeter-1.0.gem"]);

        let lock = "GEM\n  specs:\n    words (1.0)\n";
        fixture.resolve(&[], lock);
        assert_eq!(releases(&fixture), ["words-1.0.gem"]);
        let wrong = format!("{lock}CHECKSUMS\n  words (1.0) sha256=00");
        fixture.assert_refused(&[], &wrong, "checksum");
        fixture.assert_refused(&["absent"], "", "absent");
        fixture.assert_refused(&["words:3.0"], "", "words");
    });
}

#[test]
fn go_modules_come_from_the_proxy_alone() {
    with_image(GO, |fixture| {
        let root = fixture.unpack(&fixture.resolve(&["example.test/greeter"], ""));
        assert!(root.join("mod/example.test/words@v1.0.0/words.go").is_file());
        assert_eq!(fixture.last_task().0[2..], ["1.24.4", "example.test/greeter/..."]);
        assert!(!files_in(&root).iter().any(|file| file.ends_with(".zip")));

        let file = "module app\ngo 1.24.4\nrequire example.test/greeter v1.0.0\n\
                    require example.test/words v1.1.0 // indirect";
        let root = fixture.unpack(&fixture.resolve(&[], file));
        assert!(root.join("mod/example.test/words@v1.1.0/words.go").is_file());

        // Only a file for the guest's release of Go imports it.
        let root = fixture.unpack(&fixture.resolve(&["example.test/recent"], ""));
        assert!(root.join("mod/example.test/words@v1.0.0/words.go").is_file());
        fixture.assert_refused(&["example.test/absent"], "", "404");

        // Like golang.org/x/sync, it has packages only below its root.
        let root = fixture.unpack(&fixture.resolve(&["example.test/rootless"], ""));
        assert!(root.join("mod/example.test/rootless@v1.0.0/group/group.go").is_file());
    });
}
