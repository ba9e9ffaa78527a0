// Runs the install scripts of the packages in the given directories, as npm would. A `?` before a
// directory marks an optional package, which is removed if one of its scripts fails.

'use strict';

const { spawnSync } = require('node:child_process');
const { existsSync, readFileSync, rmSync } = require('node:fs');
const { dirname } = require('node:path');

/** @param {string} directory @returns {string[]} */
function binDirectories(directory) {
  return directory === '/'
    ? []
    : [`${directory}/node_modules/.bin`, ...binDirectories(dirname(directory))];
}

/** Returns what went wrong, if anything. @param {string} directory */
function install(directory) {
  const file = `${directory}/package.json`;
  const { name, version, gypfile, ...rest } = JSON.parse(readFileSync(file, 'utf8').trim());
  const scripts = { ...rest.scripts };
  const isAddon = existsSync(`${directory}/binding.gyp`) && gypfile !== false;
  if (isAddon && !scripts.preinstall) scripts.install ??= 'node-gyp rebuild';
  for (const event of ['preinstall', 'install', 'postinstall'].filter((it) => scripts[it])) {
    const env = {
      ...process.env,
      PATH: [...binDirectories(directory), process.env.PATH].join(':'),
      INIT_CWD: process.cwd(),
      // Where Node's headers are, for a package that brings its own node-gyp.
      npm_config_nodedir: dirname(dirname(process.execPath)),
      npm_lifecycle_event: event,
      npm_node_execpath: process.execPath,
      npm_package_json: file,
      npm_package_name: name,
      npm_package_version: version,
    };
    const run = spawnSync('sh', ['-c', scripts[event]], { cwd: directory, env, stdio: 'inherit' });
    if (run.status !== 0) return `the ${event} script of ${name}@${version} failed`;
  }
  return undefined;
}

for (const argument of process.argv.slice(1)) {
  const directory = argument.replace(/^\?/, '');
  const problem = install(directory);
  if (problem && directory === argument) {
    console.error(problem);
    process.exit(1);
  }
  if (problem) rmSync(directory, { recursive: true });
}
