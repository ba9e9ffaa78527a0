// Runs the job in the Node that preloaded the runner.
//
// It loads what jobs often need, removes its own traces, and blocks before Node reads main.js. The
// snapshot is taken there. When a job arrives it returns, and Node goes on to run the program.

'use strict';

const loadedAtStart = /** @type {any} */ (process).moduleLoadList.length;

const { readFileSync } = require('node:fs');
const { dirname, join } = require('node:path');
const { awaitJob, JOB_DIR, restart } = require('./agent.js');
const { Call } = require('./call.js');
const { exitQuickly, reportUncaughtErrors } = require('./exit.js');
const { forgetModulesIn, interceptOnce, internalBinding, Module, node } = require('./internals.js');
const { fail } = require('./report.js');
const { hideOwnFrames, hideRunner } = require('./traces.js');
const { runtime } = require('./versions.js');

const PRELUDE = `${__dirname}/prelude.js`;
const OUTPUTS = /** @type {const} */ (['stdout', 'stderr']);

/** @typedef {import('./agent.js').Job} Job */
/** @typedef {import('./start.js').Dialect} Dialect */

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

/** @param {string} directory */
function moveTo(directory) {
  try {
    process.chdir(directory);
  } catch (/** @type {any} */ error) {
    fail('Error', `cannot enter ${directory}: ${error.code}`);
  }
}

/** @param {Dialect} dialect */
function loadCells(dialect) {
  return new (require('./cells.js'))(dialect.compileCell);
}

/**
 * Does all that can be done before the snapshot.
 * @param {Dialect} dialect
 * @param {string | undefined} imports the packages that the job asked for
 */
function prepareWarmStart(dialect, imports) {
  const { replaceClocks, replaceEnvironment } = require('./refresh.js');
  // These two come first: modules keep what they find when they load.
  const restartClocks = replaceClocks();
  const random = require('./random.js').replaceRandom(internalBinding('contextify'));
  // After our other addon has loaded, which it would take for one of the program's.
  reportUncaughtErrors(exitQuickly());

  const warmUp = require('./warm_up.js');
  warmUp.preload();
  dialect.warmUp?.(JOB_DIR);
  warmUp.exercise();
  if (imports) require('./precompile.js')(imports.split(' '));
  const cells = loadCells(dialect);
  cells.warmUp();
  const forgetMainFile = warmUp.resolveMainFile();

  /** @param {Job} job */
  function refresh(job) {
    restartClocks();
    random.seed(job.seed);
    if (job.in_sandbox) random.guardCaches();
    if (job.source || job.dialogue === 'Cell') forgetMainFile();
    if (job.source) replaceMainFile(join(process.argv[1], '..', job.source));
    for (const argument of job.args) process.argv.push(argument);
    if (job.env) replaceEnvironment(job.env);
  }
  refresh({ seed: '0'.repeat(64), args: [], env: null, entrypoint: null });
  for (const name of OUTPUTS) prepareOutput(name, true);
  forgetModulesIn(__dirname);
  warmUp.leaveSpareMemory();
  return { cells, refresh };
}

/**
 * @param {boolean} isWarm
 * @param {Dialect} dialect
 * @param {string | undefined} imports
 */
function run(isWarm, dialect, imports) {
  hideOwnFrames();
  const warm = isWarm ? prepareWarmStart(dialect, imports) : undefined;
  if (!warm) {
    reportUncaughtErrors(undefined);
    for (const name of OUTPUTS) prepareOutput(name, false);
  }

  const job = awaitJob();
  warm?.refresh(job);
  if (job.cwd) moveTo(job.cwd);
  const mark = `bigint${job.seed}`;
  if (job.dialogue === 'Cell') {
    const cells = warm?.cells ?? loadCells(dialect);
    interceptOnce(Module, 'runMain', () => cells.serve(mark, !job.in_sandbox));
  }
  if (job.entrypoint !== null) {
    const inputs = readFileSync(`${JOB_DIR}/inputs`, 'utf8');
    new Call(job.entrypoint, inputs, mark, runtime).after(process.argv[1]);
  }
}

/**
 * To preload a file, Node looks for a package.json in its directory, and never forgets that there
 * was none. A job may bring one, so a warm Node must start elsewhere and enter the workspace later.
 */
function startOutsideWorkspace() {
  if (process.cwd() !== '/') {
    process.chdir('/');
    restart([...process.execArgv, process.argv[1]], { keepsAgent: true });
  }
  process.chdir(dirname(process.argv[1]));
}

/**
 * @param {string | undefined} start
 * @param {Dialect} dialect
 */
module.exports = (start, dialect) => {
  if (start === 'warm') startOutsideWorkspace();
  const imports = process.env.ONCEVM_IMPORT;
  delete process.env.ONCEVM_RUNNER;
  delete process.env.ONCEVM_IMPORT;
  // A worker thread has the options that the warm interpreter was started with, before its sandbox.
  if (process.env.NODE_OPTIONS?.includes(PRELUDE) && !node._preload_modules.includes(PRELUDE)) {
    require(PRELUDE);
  }
  hideRunner();
  if (start) run(start === 'warm', dialect, imports);
  if (start !== 'warm') forgetModulesIn(__dirname);
  node.moduleLoadList.length = loadedAtStart;
};
