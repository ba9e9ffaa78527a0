//! The warm JavaScript and Ruby runners, with a job whose `main.EXT` is a file of the user's.

use oncevm_executor::Status;
use serde_json::json;

use crate::support::*;

#[test]
fn javascript_runs_its_source_warm_beside_the_users_main_file() {
    let beside = |code| job("javascript", code).file("main.js", "module.exports = 'theirs'");
    let script = "
        const command = require('fs').readFileSync('/proc/self/cmdline', 'utf8');
        console.log(command.includes('_oncevm_main'), require.main === module);
        console.log(process.argv.slice(1), __filename, require('./main'));";
    let expected =
        "false true\n[ '/workspace/_oncevm_main.js', 'a' ] /workspace/_oncevm_main.js theirs\n";
    assert_eq!(output(beside(script).args(["a"])), expected);

    let module = "import it from './main.js'; const handler = () => [it, import.meta.url];";
    let run = run_expecting(Status::Ok, beside(module).inputs(json!(0)));
    assert_eq!(run.result, Some(json!(["theirs", "file:///workspace/_oncevm_main.js"])));

    let broken = run_expecting(Status::Error, beside("\n(;"));
    assert!(broken.stderr.starts_with("/workspace/_oncevm_main.js:2"), "{broken:?}");
}

#[test]
fn ruby_runs_its_source_warm_beside_the_users_main_file() {
    let beside = |code| job("ruby", code).file("main.rb", "ORIGIN = 'theirs'");
    let script = "require_relative 'main'
p File.read('/proc/self/cmdline').include?('_oncevm_main')
puts [$0, __FILE__, caller_locations(0)[0].absolute_path, ORIGIN, *ARGV, DATA.read].join(' ')
__END__
data";
    let expected =
        "false\n_oncevm_main.rb _oncevm_main.rb /workspace/_oncevm_main.rb theirs a data\n";
    assert_eq!(output(beside(script).args(["a"])), expected);

    let failed = run_expecting(Status::Error, beside("def handler(n) = 1 / n").inputs(json!(0)));
    assert_eq!(error_kind(&failed), "ZeroDivisionError");
    assert!(failed.stderr.starts_with("_oncevm_main.rb:1:in "), "{failed:?}");
}
