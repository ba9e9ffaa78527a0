// Work that is done before the snapshot, so that no job has to.

'use strict';

const { unlinkSync, writeFileSync } = require('node:fs');
const { pathToFileURL } = require('node:url');
const { JOB_DIR } = require('./agent.js');
const { Call, RESULT } = require('./call.js');
const { describe } = require('./exit.js');
const { builtin, forgetModulesIn, interceptOnce, Module, node } = require('./internals.js');
const { encodeResult } = require('./json.js');
const { READS_ASYNCHRONOUSLY, runtime } = require('./versions.js');

// Only modules whose loading reads nothing that a job can change.
const PRELOADED = `
  assert assert/strict async_hooks child_process crypto fs/promises http net os perf_hooks
  querystring readline readline/promises stream stream/consumers stream/promises string_decoder
  timers/promises tty v8 vm worker_threads zlib internal/fs/streams
`;

function preload() {
  for (const id of PRELOADED.trim().split(/\s+/)) builtin(id);
}

/**
 * Fills Node's path caches for main.js, which saves a job system calls. Returns a function that
 * clears them, for a job whose main.js is the user's own file or absent.
 */
function resolveMainFile() {
  const path = process.argv[1];
  /** @type {Map<string, string> | undefined} */
  let realPaths;
  interceptOnce(builtin('fs'), 'realpathSync', (realpath, file, options) => {
    realPaths = options[builtin('internal/fs/utils').realpathCacheKey];
    return realpath(file, options);
  });
  Module._findPath(path, null, true);
  return () => {
    realPaths?.delete(path);
    forgetModulesIn(path);
  };
}

/** Runs the code that most jobs need, which V8 compiles only on first use. */
function exercise() {
  const { Console } = builtin('console');
  const { Writable } = builtin('stream');
  const sink = new Writable({
    write: (/** @type {any[]} */ ...[, , done]) => done(),
  });
  const quiet = new Console(sink);
  const sample = { list: [1, 1.5, 'é', null, 2n ** 63n], date: new Date(), nested: { is: true } };
  quiet.log('%s %d', 'text', 2, sample, new Map([[1, new Set()]]), new Error(), Buffer.from('a'));
  quiet.error(2, (1234.5).toLocaleString(), new Date().toLocaleString(), 'a'.localeCompare('b'));
  for (const stream of [process.stdout, process.stderr]) stream.write('', () => {});
  describe(new Error());
  clearTimeout(setTimeout(() => {}));
  clearImmediate(setImmediate(() => {}));
  builtin('crypto').createHash('sha256').update('text').digest('hex');
  exerciseLoaders(encodeResult(sample, 'mark'));
}

/** Runs a function from each kind of module. @param {string} inputs */
function exerciseLoaders(inputs) {
  /** @type {(name: string, source: string, load: (path: string) => unknown) => void} */
  const run = (name, source, load) => {
    const path = `${JOB_DIR}/${name}`;
    writeFileSync(path, `${source} const handler = (it) => it;`);
    new Call('handler', inputs, 'mark', runtime).after(path);
    load(path);
    node._tickCallback();
    unlinkSync(path);
    // If a release of Node has broken functions, there is no result, and so no snapshot.
    unlinkSync(RESULT);
  };
  run('script.js', 'require("node:fs"); require("path");', (it) => Module._load(it, null, false));
  const source = 'import { escape } from "node:querystring"; export default await escape("a");';
  if (READS_ASYNCHRONOUSLY) import(`data:text/javascript,${source}`);
  else run('module.js', source, (it) => import(pathToFileURL(it).href));
  node._tickCallback();
  forgetModulesIn(JOB_DIR);
}

/** References that keep the allocators from releasing spare memory. @type {unknown[]} */
const anchors = [];

/** Leaves the stack, V8's heap and malloc some mapped memory to spare. */
function leaveSpareMemory() {
  const { setFlagsFromString } = builtin('v8');
  setFlagsFromString('--expose-gc');
  const collect = builtin('vm').runInNewContext('gc');
  setFlagsFromString('--no-expose-gc');

  /** @type {(depth: number) => number} */
  const descend = (depth) => depth && descend(depth - 1) + 1;
  descend(3_000);

  const buffers = Array.from({ length: 64 }, () => Buffer.alloc(60_000, 1));
  const arrays = Array.from({ length: 1_024 }, () => new Array(512).fill(0));
  collect();
  anchors.push(buffers.at(-1), ...arrays.filter((_, index) => index % 32 === 0));
  buffers.length = arrays.length = 0;
  collect();
  // Measuring the heap finishes the sweeping, which a job would otherwise have to do.
  builtin('v8').getHeapCodeStatistics();

  // Fill both halves of the young generation, and leave it empty.
  for (let half = 0; half < 2; half++) {
    const spaces = builtin('v8').getHeapSpaceStatistics();
    const young = spaces.find((/** @type {any} */ it) => it.space_name === 'new_space');
    for (let left = young.space_available_size; left > 0; left -= 4_096) {
      arrays[0] = new Array(512).fill(0);
    }
    collect({ type: 'minor' });
  }
  // V8 makes machine code in batches. With its 4 KiB, even the shortest job would fill one.
  setFlagsFromString('--baseline-batch-compilation-threshold=32768');
}

module.exports = { leaveSpareMemory, preload, exercise, resolveMainFile };
