// How the agent starts the runner and gives it a job. Only Node's public API is used here.

'use strict';

// A program may replace any function, so each file takes those that it needs before it runs.
const { closeSync, readSync, writeSync } = require('node:fs');
const { StringDecoder } = require('node:string_decoder');

// Each further interpreter of a sandbox has a directory of its own.
const JOB_DIR = process.env.ONCEVM_CONTEXT || '/run/oncevm/job';
delete process.env.ONCEVM_CONTEXT;
const JOB_FD = 3;
const READY_FD = 4;
const EXEC_ADDON = '/usr/local/lib/oncevm/exec.node';
const { parse } = JSON;

/**
 * @typedef {object} Job
 * @property {string} seed
 * @property {string[]} args
 * @property {Record<string, string> | null} env
 * @property {string | null} entrypoint
 * @property {string} [dialogue]
 * @property {string} [source]
 * @property {string} [cwd]
 * @property {boolean} [in_sandbox]
 */

/** What Node needs before it is warmed up. A program's peak memory starts from there. */
const BASE_KIB = String(process.memoryUsage.rss() >> 10);

const buffer = Buffer.alloc(32_768);
const decoder = new StringDecoder();

/** The snapshot is taken while this waits. @returns {Job} */
function awaitJob() {
  writeSync(READY_FD, BASE_KIB);
  closeSync(READY_FD);
  let line = '';
  while (!line.endsWith('\n')) {
    const count = readSync(JOB_FD, buffer) || process.exit(1);
    line += decoder.write(buffer.subarray(0, count));
  }
  closeSync(JOB_FD);
  return parse(line);
}

/** @param {Record<string, string>} env */
function setEnvironment(env) {
  // Setting them all anew keeps their order. Node itself follows a change of TZ.
  for (const name of Object.keys(process.env)) delete process.env[name];
  Object.assign(process.env, env);
}

/** Removes the runner's options from `process.execArgv`. They follow any that programs get. */
function hideOptions() {
  const isOurs = (/** @type {string} */ it) =>
    it === '--expose-internals' || it.startsWith(`--require=${__dirname}/`);
  const first = process.execArgv.findIndex(isOurs);
  if (first >= 0) process.execArgv.length = first;
}

/**
 * Replaces this process with a new Node.
 * @param {string[]} args
 * @param {{ keepsAgent: boolean }} options whether the job has yet to come
 */
function restart(args, { keepsAgent }) {
  /** @type {{ exports: any }} */
  const addon = { exports: {} };
  process.dlopen(addon, EXEC_ADDON);
  const words = [process.execPath, process.argv0, ...args];
  addon.exports(Buffer.from(`${words.join('\0')}\0`), keepsAgent ? READY_FD : 2);
}

module.exports = { awaitJob, hideOptions, JOB_DIR, restart, setEnvironment };
