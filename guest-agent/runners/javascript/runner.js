// The JavaScript runner.
//
// The agent starts a real `node main.js` that preloads this file. It loads what jobs often need,
// removes its own traces, and blocks before Node reads main.js. The snapshot is taken there. When
// a job arrives this file returns, and Node itself goes on to run the program.
//
// It uses Node's internal modules, so it is tied to the major version in the recipe.

'use strict';

const loadedAtStart = /** @type {any} */ (process).moduleLoadList.length;

// A program may replace any function, so each file takes those that it needs before it runs.
const { closeSync, readFileSync, readSync, writeSync } = require('node:fs');
const { Call } = require('./call.js');
const { replaceClocks, replaceEnvironment, replaceRandom } = require('./catch_up.js');
const { describe, exitQuickly, reportUncaughtErrors } = require('./endings.js');
const internals = require('./internals.js');
const { encodeResult } = require('./json.js');
const { leaveMemoryToSpare, preload, rehearse, shortenEsmLoad } = require('./warm_up.js');

const JOB_FD = 3;
const READY_FD = 4;
const INPUTS = '/run/oncevm/job/inputs';
const { parse } = JSON;
const { BuiltinModule, builtin, forgetModulesIn, interceptOnce, internalBinding, Module, node } =
  internals;

/**
 * @typedef {object} Job
 * @property {string} seed
 * @property {string[]} args
 * @property {Record<string, string> | null} env
 * @property {string | null} entrypoint
 * @property {string} [dialogue]
 */

// Traces of the runner

/** Undoes the options that started us. A worker thread inherits them, so it comes here too. */
function leaveNoTrace() {
  process.execArgv.length = 0;
  const others = node._preload_modules.filter((/** @type {string} */ it) => it !== __filename);
  Object.defineProperty(process, '_preload_modules', { value: others });
  forgetModulesIn(__dirname);

  /** @param {string} id */
  const isPublic = (id) => !id.startsWith('internal/');
  const ids = [...Module.builtinModules, ...BuiltinModule.getSchemeOnlyModuleNames()];
  BuiltinModule.setRealmAllowRequireByUsers(ids.filter(isPublic));
  Module.builtinModules = Object.freeze(Module.builtinModules.filter(isPublic));
}

function hideOwnFrames() {
  const { prepareStackTraceCallback } = builtin('internal/errors');
  // Not the helpers that load later: a cell's stack is cut at their frames.
  const isOurs = Object.create(null);
  const { children } = /** @type {any} */ (module);
  for (const { filename } of [module, ...children]) isOurs[filename] = true;
  internalBinding('errors').setPrepareStackTraceCallback(
    (/** @type {unknown} */ realm, /** @type {Error} */ error, /** @type {any[]} */ frames) => {
      const shown = [];
      for (let i = 0; i < frames.length; i++) {
        if (!isOurs[frames[i].getFileName()]) shown[shown.length] = frames[i];
      }
      return prepareStackTraceCallback(realm, error, shown);
    },
  );
}

// Output

const OUTPUTS = /** @type {const} */ (['stdout', 'stderr']);

/**
 * Node queues what does not fit into a pipe, and a program that is killed, or is busy until then,
 * would lose it. So writes block, as they do on a terminal.
 * @param {'stdout' | 'stderr'} name
 * @param {boolean} isWarm
 */
function prepareOutput(name, isWarm) {
  const original = /** @type {PropertyDescriptor} */ (Object.getOwnPropertyDescriptor(node, name));
  const open = () => {
    const stream = original.get?.();
    stream._handle?.setBlocking(true);
    return stream;
  };
  // Until the program asks for it, it must not be among the active resources.
  const early = isWarm ? open() : undefined;
  early?._handle?.unref();
  Object.defineProperty(process, name, {
    get() {
      Reflect.defineProperty(process, name, original);
      early?._handle?.ref();
      return early ?? open();
    },
  });
}

// Helpers that only some jobs need

const tools = { ...internals, describe, encodeResult };

/** @param {string} name */
function loadHelper(name) {
  const helper = require(`./${name}`);
  forgetModulesIn(__dirname);
  return helper;
}

/** @returns {import('./cells.js')} */
function loadCells() {
  return new (loadHelper('cells.js'))(tools, loadHelper('cell_source.js')(builtin));
}

// The job

/** @param {Buffer} buffer @returns {Job} */
function awaitJob(buffer) {
  writeSync(READY_FD, '.');
  closeSync(READY_FD);
  let line = '';
  const decoder = new (builtin('string_decoder').StringDecoder)();
  while (!line.endsWith('\n')) {
    const count = readSync(JOB_FD, buffer) || node.reallyExit(1);
    line += decoder.write(buffer.subarray(0, count));
  }
  closeSync(JOB_FD);
  return parse(line);
}

/**
 * @param {boolean} isWarm
 * @param {string | undefined} imports
 */
function run(isWarm, imports) {
  const path = process.argv[1];
  const url = builtin('url').pathToFileURL(path).href;
  const buffer = Buffer.alloc(32_768);
  hideOwnFrames();
  reportUncaughtErrors(isWarm ? exitQuickly() : undefined);

  /** @type {(job: Job) => void} */
  let catchUp = () => {};
  /** @type {(job: Job, source: string) => void} */
  let checkPackages = () => {};
  /** @type {import('./cells.js') | undefined} */
  let cells;
  if (isWarm) {
    // These two come first: modules keep what they find when they load.
    const restartClocks = replaceClocks();
    const seedRandom = replaceRandom();
    catchUp = (job) => {
      restartClocks();
      seedRandom(job.seed);
      for (const argument of job.args) process.argv.push(argument);
      if (job.env) replaceEnvironment(job.env);
    };
    preload();
    rehearse();
    catchUp({ seed: '0'.repeat(64), args: [], env: null, entrypoint: null });
    if (imports) checkPackages = loadHelper('early_imports.js')(imports.split(' '), tools);
    cells = loadCells();
    cells.rehearse();
    // Node keeps the answer, which spares a job the system calls.
    builtin('internal/modules/helpers').toRealPath(Module._findPath(path, null, true));
    shortenEsmLoad(path, url);
  }
  for (const name of OUTPUTS) prepareOutput(name, isWarm);
  if (isWarm) leaveMemoryToSpare();

  const job = awaitJob(buffer);
  catchUp(job);
  const isCell = job.dialogue === 'Cell';
  checkPackages(job, isCell ? INPUTS : path);
  if (isCell) {
    const loaded = cells ?? loadCells();
    interceptOnce(Module, 'runMain', () => loaded.serve(`bigint${job.seed}`));
  }
  if (job.entrypoint !== null) {
    const call = new Call(job.entrypoint, readFileSync(INPUTS, 'utf8'), `bigint${job.seed}`);
    call.afterCommonJs();
    call.afterEsModule(url);
  }
}

const { ONCEVM_RUNNER: start, ONCEVM_IMPORT: imports } = process.env;
delete process.env.ONCEVM_RUNNER;
delete process.env.ONCEVM_IMPORT;
leaveNoTrace();
if (start) run(start === 'warm', imports);
node.moduleLoadList.length = loadedAtStart;
