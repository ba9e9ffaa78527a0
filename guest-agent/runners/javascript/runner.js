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
const { join } = require('node:path');
const { pathToFileURL } = require('node:url');
const { Call } = require('./call.js');
const { replaceClocks, replaceEnvironment } = require('./refresh.js');
const { describe, exitQuickly, reportUncaughtErrors } = require('./exit.js');
const internals = require('./internals.js');
const { encodeResult } = require('./json.js');
const { replaceRandom } = require('./random.js');
const warmUp = require('./warm_up.js');

const JOB_FD = 3;
const READY_FD = 4;
const INPUTS = '/run/oncevm/job/inputs';
const PRELUDE = `${__dirname}/prelude.js`;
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
 * @property {string} [source]
 * @property {boolean} [in_sandbox]
 */

// Traces of the runner

/** Undoes the options that started us. A worker thread inherits them, so it comes here too. */
function hideRunner() {
  process.execArgv.length = 0;
  const others = node._preload_modules.filter(
    (/** @type {string} */ it) => !it.startsWith(__dirname),
  );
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
  isOurs[`${__dirname}/precompile.js`] = true;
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

/** Makes Node run this file, not the one on its command line. @param {string} path */
function replaceMainFile(path) {
  process.argv[1] = path;
  const original = Object.getOwnPropertyDescriptor(Module, 'runMain') ?? {};
  // A bound function adds no frame to the program's stack.
  Object.defineProperty(Module, 'runMain', {
    get() {
      Object.defineProperty(Module, 'runMain', original);
      return original.value.bind(Module, path);
    },
  });
}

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
  const buffer = Buffer.alloc(32_768);
  hideOwnFrames();
  // These two come first: modules keep what they find when they load.
  const restartClocks = isWarm ? replaceClocks() : undefined;
  const random = isWarm ? replaceRandom(internalBinding('contextify')) : undefined;
  reportUncaughtErrors(isWarm ? exitQuickly() : undefined);

  let mainUrl = pathToFileURL(process.argv[1]).href;
  /** @type {(job: Job) => void} */
  let refresh = () => {};
  /** @type {import('./cells.js') | undefined} */
  let cells;
  if (isWarm) {
    warmUp.preload();
    warmUp.exercise();
    if (imports) loadHelper('precompile.js')(imports.split(' '), internals);
    cells = loadCells();
    cells.warmUp();
    const forgetMainFile = warmUp.resolveMainFile();
    refresh = (job) => {
      restartClocks?.();
      random?.seed(job.seed);
      if (job.in_sandbox) random?.guardCaches();
      if (job.source || job.dialogue === 'Cell') forgetMainFile();
      if (job.source) {
        replaceMainFile(join(process.argv[1], '..', job.source));
        mainUrl = pathToFileURL(process.argv[1]).href;
      }
      for (const argument of job.args) process.argv.push(argument);
      if (job.env) replaceEnvironment(job.env);
    };
    refresh({ seed: '0'.repeat(64), args: [], env: null, entrypoint: null });
    warmUp.shortenEsmLoad(() => mainUrl);
  }
  for (const name of OUTPUTS) prepareOutput(name, isWarm);
  if (isWarm) warmUp.leaveSpareMemory();

  const job = awaitJob(buffer);
  refresh(job);
  if (job.dialogue === 'Cell') {
    const loaded = cells ?? loadCells();
    interceptOnce(Module, 'runMain', () => loaded.serve(`bigint${job.seed}`, !job.in_sandbox));
  }
  if (job.entrypoint !== null) {
    const call = new Call(job.entrypoint, readFileSync(INPUTS, 'utf8'), `bigint${job.seed}`);
    call.afterCommonJs();
    call.afterEsModule(mainUrl);
  }
}

const { ONCEVM_RUNNER: start, ONCEVM_IMPORT: imports } = process.env;
delete process.env.ONCEVM_RUNNER;
delete process.env.ONCEVM_IMPORT;
// A worker thread has the options that the warm interpreter was started with, before its sandbox.
if (process.env.NODE_OPTIONS?.includes(PRELUDE) && !node._preload_modules.includes(PRELUDE)) {
  require(PRELUDE);
}
hideRunner();
if (start) run(start === 'warm', imports);
node.moduleLoadList.length = loadedAtStart;
