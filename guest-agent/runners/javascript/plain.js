// Runs the job on a version of Node that the runner does not know: nothing is prepared, and a new
// Node starts once the job has come. Only the public API is used, so there are no cells.

'use strict';

const { spawnSync } = require('node:child_process');
const { readFileSync } = require('node:fs');
const Module = require('node:module');
const { join } = require('node:path');
const { awaitJob, hideOptions, JOB_DIR, restart, setEnvironment } = require('./agent.js');
const { Call, editWithHooks } = require('./call.js');
const { describe, fail, report } = require('./report.js');

/** @type {import('./call.js').Runtime} */
const runtime = {
  editMain: editWithHooks,
  isValidModule(input) {
    const args = ['--input-type=module', '--check'];
    return spawnSync(process.execPath, args, { input, env: {} }).status !== 1;
  },
  raise(error) {
    process.nextTick(() => {
      throw error; // node-do-not-add-exception-line
    });
  },
};

/** @param {string} what */
function refuse(what) {
  const advice = 'use a version that a built-in image has';
  fail('UnsupportedRuntime', `${what} cannot run on Node ${process.versions.node}; ${advice}`);
}

/** @param {boolean} isWarm */
function restartForJob(isWarm) {
  const { args, dialogue, entrypoint, env, seed, source } = awaitJob();
  if (dialogue === 'Cell') refuse('cells');
  if (entrypoint !== null && !Module.registerHooks) refuse('functions');
  if (env) setEnvironment(env);
  process.env.ONCEVM_RUNNER = JSON.stringify({ entrypoint, seed });
  const main = isWarm && source ? join(process.argv[1], '..', source) : process.argv[1];
  const options = [...process.execArgv, `--require=${__dirname}/runner.js`];
  restart([...options, main, ...args], { keepsAgent: false });
}

/** @param {Pick<import('./agent.js').Job, 'entrypoint' | 'seed'>} job */
function prepare({ entrypoint, seed }) {
  process.on('uncaughtExceptionMonitor', (thrown) => {
    const isHandled =
      process.listenerCount('uncaughtException') || process.hasUncaughtExceptionCaptureCallback();
    if (!isHandled) report(() => describe(thrown));
  });
  if (entrypoint === null) return;
  const inputs = readFileSync(`${JOB_DIR}/inputs`, 'utf8');
  new Call(entrypoint, inputs, `bigint${seed}`, runtime).after(process.argv[1]);
}

/** @param {string | undefined} start `warm` or `cold`, and after the restart the job as JSON */
module.exports = (start) => {
  delete process.env.ONCEVM_RUNNER;
  delete process.env.ONCEVM_IMPORT;
  hideOptions();
  for (const path of Object.keys(require.cache)) {
    if (path.startsWith(`${__dirname}/`)) delete require.cache[path];
  }
  if (start === 'warm' || start === 'cold') restartForJob(start === 'warm');
  else if (start) prepare(JSON.parse(start));
};
