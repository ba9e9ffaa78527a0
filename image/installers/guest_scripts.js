// Runs the install scripts of the packages in the given folders, as npm would. A `?` before a
// folder marks an optional package, which is removed if a script of its fails.

'use strict';

const { spawnSync } = require('node:child_process');
const { existsSync, readFileSync, rmSync } = require('node:fs');
const { dirname } = require('node:path');

/** @param {string} folder @returns {string[]} */
function programFolders(folder) {
  return folder === '/' ? [] : [`${folder}/node_modules/.bin`, ...programFolders(dirname(folder))];
}

/** Returns what went wrong, if anything. @param {string} folder */
function install(folder) {
  const file = `${folder}/package.json`;
  const { name, version, gypfile, ...rest } = JSON.parse(readFileSync(file, 'utf8').trim());
  const scripts = { ...rest.scripts };
  const isAddon = existsSync(`${folder}/binding.gyp`) && gypfile !== false;
  if (isAddon && !scripts.preinstall) scripts.install ??= 'node-gyp rebuild';
  for (const event of ['preinstall', 'install', 'postinstall'].filter((it) => scripts[it])) {
    const env = {
      ...process.env,
      PATH: [...programFolders(folder), process.env.PATH].join(':'),
      INIT_CWD: process.cwd(),
      npm_lifecycle_event: event,
      npm_node_execpath: process.execPath,
      npm_package_json: file,
      npm_package_name: name,
      npm_package_version: version,
    };
    const run = spawnSync('sh', ['-c', scripts[event]], { cwd: folder, env, stdio: 'inherit' });
    if (run.status !== 0) {
      const hint = isAddon ? '. It is an addon, which needs node-gyp and a C++ compiler' : '';
      return `the ${event} script of ${name}@${version} failed${hint}`;
    }
  }
  return undefined;
}

for (const argument of process.argv.slice(1)) {
  const folder = argument.replace(/^\?/, '');
  const problem = install(folder);
  if (problem && folder === argument) {
    console.error(problem);
    process.exit(1);
  }
  if (problem) rmSync(folder, { recursive: true });
}
