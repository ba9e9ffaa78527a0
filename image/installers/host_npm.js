// Loaded before the host's npm. Even with --ignore-scripts, some releases run the `prepare` script
// of a dependency that is a repository or a folder, so npm may start no program at all.

'use strict';

const children = require('node:child_process');

// A version manager's launcher, which may be a Node program too, must still start npm.
const script = require('node:fs').realpathSync(process.argv[1] ?? '.');
if (script.endsWith('/npm-cli.js')) {
  const refuse = () => {
    throw new Error("a package depends on a repository or a folder; only a registry's can be used");
  };
  Object.assign(children.ChildProcess.prototype, { spawn: refuse });
  Object.assign(children, { spawnSync: refuse, execSync: refuse, execFileSync: refuse });

  // npm prefers releases that suit its own Node. Claiming a newer one could break npm itself.
  const guests = process.env.ONCEVM_NODE ?? '';
  if (Number.parseInt(guests, 10) <= Number.parseInt(process.versions.node, 10)) {
    Object.defineProperty(process, 'version', { value: `v${guests}` });
  }
}
