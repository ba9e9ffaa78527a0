// Loaded before the host's npm. Even with --ignore-scripts, some releases run the `prepare` script
// of a dependency that is a repository or a directory, so npm may start no program at all.

'use strict';

const children = require('node:child_process');

// A version manager's launcher, which may be a Node program too, must still start npm.
const script = require('node:fs').realpathSync(process.argv[1] ?? '.');
if (script.endsWith('/npm-cli.js')) {
  const refuse = () => {
    throw new Error(
      "a package depends on a repository or a directory; only a registry's can be used",
    );
  };
  Object.assign(children.ChildProcess.prototype, { spawn: refuse });
  Object.assign(children, { spawnSync: refuse, execSync: refuse, execFileSync: refuse });

  const fromNpm = require('node:module').createRequire(script);

  // npm prefers releases that suit its own Node, and leaves out optional packages that do not.
  const checks = fromNpm('npm-install-checks');
  const { checkEngine } = checks;
  /** @param {unknown} release @param {string} npm @param {string} _node @param {boolean} force */
  checks.checkEngine = (release, npm, _node, force) =>
    checkEngine(release, npm, `v${process.env.ONCEVM_NODE}`, force);

  // An npm that lacks --allow-remote would fetch any address that a package names.
  const pacote = fromNpm('pacote');
  const { manifest } = pacote;
  /** @param {{type?: string}} wanted @param {unknown} options */
  pacote.manifest = async (wanted, options) => {
    if (wanted.type !== 'remote') return manifest(wanted, options);
    throw Object.assign(new Error('a package depends on a URL'), { code: 'EALLOWREMOTE' });
  };
}
