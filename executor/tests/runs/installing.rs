//! Packages from registries on loopback, added to sandboxes that are already running.

use oncevm_executor::{Egress, Executor, Grant, PackageManager, SandboxSpec};
use oncevm_test_support::mock::OneServer;
use oncevm_test_support::registry::with_registries;

use crate::support::*;

#[test]
fn the_host_adds_wheels_which_a_running_interpreter_finds() {
    with_registries(|_| {
        let executor = Executor::builder().allow_packages(true).start().unwrap();
        let sandbox = executor.sandbox(SandboxSpec::new("python")).unwrap();
        assert_eq!(error_kind(&cell(&sandbox, "import greeter")), "ModuleNotFoundError");
        let summary = sandbox.install(None, ["greeter", "moving<2"]).unwrap();
        assert_eq!(summary, "Installed greeter==1.0, moving==1.0, words==1.0");
        assert_eq!(
            succeeded(cell(&sandbox, "import greeter; greeter.main()")).stdout,
            "hello 1.0\n"
        );

        sandbox.install(None, ["moving"]).unwrap();
        let script = "greet; cd ~/.local/lib/*/site-packages; echo moving-* moving/*";
        let expected = "hello 1.0\nmoving-2.0.dist-info moving/__init__.py moving/new.py\n";
        assert_eq!(stdout_of(&sandbox, script), expected);
        assert_refused(sandbox.install(None, ["missing"]), "missing");
        assert_refused(sandbox.install(None, ["--index-url=x"]), "give the names");
        assert_refused(sandbox.install(Some(PackageManager::Npm), ["greeter"]), "node ended");
    });
}

#[test]
fn root_gets_wheels_where_pip_would_put_them() {
    with_registries(|_| {
        let executor = Executor::builder().allow_packages(true).start().unwrap();
        let sandbox = executor.sandbox(SandboxSpec::new("python").user("root")).unwrap();
        assert_eq!(error_kind(&cell(&sandbox, "import greeter")), "ModuleNotFoundError");
        sandbox.install(None, ["greeter"]).unwrap();
        succeeded(cell(&sandbox, "import greeter"));
        assert_eq!(stdout_of(&sandbox, "command -v greet"), "/usr/local/bin/greet\n");
    });
}

#[test]
fn the_host_adds_npm_packages_each_with_its_own_dependencies() {
    with_registries(|_| {
        let executor = Executor::builder().allow_packages(true).start().unwrap();
        let sandbox = executor.sandbox(SandboxSpec::new("javascript")).unwrap();
        assert_eq!(sandbox.install(None, ["greeter"]).unwrap(), "Installed greeter@1.0.0");
        let summary = sandbox.install(None, ["@local/words@1.0.0"]).unwrap();
        assert_eq!(summary, "Installed @local/words@1.0.0");
        let code = "console.log(require('greeter').hello, require('@local/words').hello)";
        assert_eq!(succeeded(cell(&sandbox, code)).stdout, "hello 1.1.0 hello 1.0.0\n");
        assert!(
            sandbox.read_lines("node_modules/.bin/greet", 1, 1).unwrap().text.starts_with("#!")
        );
        assert_eq!(sandbox.patch().unwrap(), b"");
    });
}

#[test]
#[ignore = "starts pip in a guest"]
fn where_the_host_may_not_the_guest_downloads_through_its_egress() {
    with_registries(|address| {
        let index = Grant::egress(Egress::to(["index.test"]).unwrap());
        let builder = Executor::builder().grant("index", index);
        let executor = builder
            .network(OneServer(address.trim_start_matches("http://").parse().unwrap()))
            .start()
            .unwrap();
        let spec = SandboxSpec::new("python").env("PIP_INDEX_URL", "http://index.test/simple/");
        let spec = spec.env("PIP_TRUSTED_HOST", "index.test");
        assert_refused(executor.sandbox(spec.clone()).unwrap().install(None, ["words"]), "are off");
        let sandbox = executor.sandbox(spec.grants(["index"])).unwrap();
        assert!(sandbox.install(None, ["words"]).unwrap().contains("installed words-2.0"));
        assert_eq!(
            succeeded(cell(&sandbox, "import words; print(words.HELLO)")).stdout,
            "hello 2.0\n"
        );
    });
}
