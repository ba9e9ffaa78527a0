// The JavaScript runner.
//
// The agent starts a real `node main.js` that preloads this file. It loads what jobs often need,
// removes its own traces, and blocks before Node reads main.js. The snapshot is taken there. When
// a job arrives this file returns, and Node itself goes on to run the program.
//
// It uses Node's internal modules, so it is tied to the major version in the recipe.

'use strict';

const JOB_FD = 3;
const READY_FD = 4;
const JOB_FOLDER = '/run/oncevm/job';
const INPUTS = `${JOB_FOLDER}/inputs`;
const RESULT = `${JOB_FOLDER}/result`;
const ERROR = `${JOB_FOLDER}/error`;
const EXIT_ADDON = '/usr/local/lib/oncevm/exit.node';
const LONGEST_REPORT = 16_000;

// Only modules whose loading reads nothing that a job can change.
const PRELOADED = `
  assert assert/strict async_hooks child_process crypto fs/promises http net os perf_hooks
  querystring readline readline/promises stream stream/consumers stream/promises string_decoder
  timers/promises tty v8 vm worker_threads zlib internal/fs/streams
`;

/**
 * @typedef {object} Job
 * @property {string} seed
 * @property {string[]} args
 * @property {Record<string, string> | null} env
 * @property {string | null} entrypoint
 * @property {string} [dialogue]
 */

/** @typedef {(...args: any[]) => any} Method */

/** Node's `process`, with the members that have no published type. @type {any} */
const node = process;
const loadedAtStart = node.moduleLoadList.length;

// A program may replace any of these, so they are taken before it runs.
const {
  closeSync,
  readFileSync,
  readSync,
  unlinkSync,
  writeFileSync,
  writeSync,
} = require('node:fs');
const { inspect, types } = require('node:util');
const { parse, stringify } = JSON;
const { apply } = Reflect;

/** @type {any} */
const Module = module.constructor;
/** @type {(id: string) => any} */
const exposed = require;
const BuiltinModule = exposed('internal/modules/helpers').loadBuiltinModule('fs').constructor;
const internalBinding = takeInternalBinding();

/** Loads any of Node's modules, even after we have hidden the internal ones. @param {string} id */
function builtin(id) {
  return BuiltinModule.map.get(id).compileForInternalLoader();
}

/** The module that offers it also prints a warning and adds two globals. */
function takeInternalBinding() {
  interceptOnce(process, 'emitWarning', () => {});
  const offered = builtin('internal/test/binding');
  for (const name of Object.keys(offered)) Reflect.deleteProperty(globalThis, name);
  return offered.internalBinding;
}

/**
 * Sends the next call of a method to `replacement`, having put the original back.
 * @param {any} owner
 * @param {string} name
 * @param {(original: Method, ...args: any[]) => unknown} replacement
 */
function interceptOnce(owner, name, replacement) {
  const original = owner[name];
  const isOwn = Object.hasOwn(owner, name);
  owner[name] = function (/** @type {unknown[]} */ ...args) {
    if (isOwn) owner[name] = original;
    else delete owner[name];
    return replacement(original.bind(this), ...args);
  };
}

/**
 * A bound function prints as native code, as the one that it stands in for does.
 * @param {string} name
 * @param {Method} body
 */
function asNative(name, body) {
  return Object.defineProperty(body.bind(undefined), 'name', { value: name });
}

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

/** @param {string} folder */
function forgetModulesIn(folder) {
  for (const cache of [Module._cache, Module._pathCache]) {
    for (const key in cache) {
      if (key.startsWith(folder)) delete cache[key];
    }
  }
}

/** Node has noted that the workspace has no package.json, but a job may bring one. */
function forgetPackageFiles() {
  const reader = BuiltinModule.map.get('internal/modules/package_json_reader');
  const inUse = reader.exports;
  reader.loaded = false;
  Object.assign(inUse, reader.compileForInternalLoader());
}

function hideOwnFrames() {
  const { prepareStackTraceCallback } = builtin('internal/errors');
  internalBinding('errors').setPrepareStackTraceCallback(
    (/** @type {unknown} */ realm, /** @type {Error} */ error, /** @type {any[]} */ frames) => {
      const shown = [];
      for (let i = 0; i < frames.length; i++) {
        if (frames[i].getFileName() !== __filename) shown[shown.length] = frames[i];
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

// What the snapshot would otherwise freeze

/**
 * Makes a generator for Math.random: SFC32, with 53 bits in each number. V8 seeds its own from
 * state that is in the snapshot, and takes only 32 bits from outside. The text of this function
 * also runs in `vm` contexts, so it must not use anything around it.
 * @param {Int32Array | number[]} state four words
 */
function makeRandom(state) {
  const next = () => {
    const word = (state[0] + state[1] + state[3]++) | 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = (state[2] + (state[2] << 3)) | 0;
    state[2] = (((state[2] << 21) | (state[2] >>> 11)) + word) | 0;
    return word;
  };
  return () => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
}

/** Returns the function that seeds Math.random, here and in every context made later. */
function replaceRandom() {
  const [own, forContexts] = [new Int32Array(4), new Int32Array(4)];
  Math.random = asNative('random', makeRandom(own));

  const nextSeed = makeRandom(forContexts);
  const contextify = internalBinding('contextify');
  const { makeContext } = contextify;
  contextify.makeContext = (/** @type {object} */ sandbox, /** @type {unknown[]} */ ...rest) => {
    const context = makeContext(sandbox, ...rest);
    // A Math in the sandbox hides the context's own.
    if (typeof sandbox !== 'object' || !('Math' in sandbox)) {
      // As text, so that no object of this realm gets in.
      const words = Array.from(own, () => (nextSeed() * 2 ** 32) | 0);
      const random = `(${makeRandom})([${words}]).bind()`;
      const named = `({}).constructor.defineProperty(${random}, 'name', { value: 'random' })`;
      runInContext(`Math.random = ${named}`, context);
    }
    return context;
  };
  const { runInContext } = builtin('vm');

  return (/** @type {string} */ seed) => {
    for (let i = 0; i < 8; i++) {
      (i < 4 ? own : forContexts)[i % 4] = Number.parseInt(seed.slice(8 * i, 8 * i + 8), 16);
    }
  };
}

/** Returns the function that makes the present moment the start of the process. */
function replaceClocks() {
  const { constants, milestones, now } = internalBinding('performance');
  const wallOrigin = constants.NODE_PERFORMANCE_MILESTONE_TIME_ORIGIN_TIMESTAMP;
  const realOrigin = milestones[constants.NODE_PERFORMANCE_MILESTONE_TIME_ORIGIN];
  let skipped = 0;
  // Event was loaded before us, and keeps the real clock.
  const { prototype } = builtin('internal/event_target').Event;
  const stamp = /** @type {Method} */ (
    Object.getOwnPropertyDescriptor(prototype, 'timeStamp')?.get
  );
  Object.defineProperty(prototype, 'timeStamp', {
    get() {
      return apply(stamp, this, []) - skipped;
    },
  });
  builtin('internal/perf/utils').now = () => now() - skipped;
  process.uptime = asNative('uptime', () => (now() - skipped) / 1e3);

  return () => {
    skipped = now();
    // Those that lie ahead are -1.
    for (let i = 0; i < milestones.length; i++) {
      if (milestones[i] > 0) milestones[i] = realOrigin + skipped * 1e6;
    }
    milestones[wallOrigin] = Date.now() * 1e3;
  };
}

/** @param {Record<string, string>} env */
function replaceEnvironment(env) {
  // Setting them all anew keeps their order. Node itself follows a change of TZ.
  for (const name of Object.keys(process.env)) delete process.env[name];
  Object.assign(process.env, env);
  Module._initPaths();
}

// Endings

/**
 * @param {string} type
 * @param {string} message
 * @param {string} traceback
 */
function encodeReport(type, message, traceback) {
  /** @type {(text: string, length: number) => string} */
  const cut = (text, length) => text.slice(0, length).toWellFormed();
  return stringify({
    type: cut(type, 200),
    message: cut(message, LONGEST_REPORT),
    // A long message comes before the frames.
    traceback: traceback.slice(-LONGEST_REPORT).toWellFormed(),
  });
}

/** @param {any} thrown */
function describe(thrown) {
  if (!types.isNativeError(thrown) && !(thrown instanceof Error)) {
    return encodeReport('ThrownValue', typeof thrown === 'string' ? thrown : inspect(thrown), '');
  }
  /** @type {any} */
  const error = thrown;
  // A subclass that sets no name inherits "Error".
  let type = String((error.name === 'Error' && error.constructor?.name) || error.name);
  if (/^(ERR_)?MODULE_NOT_FOUND$|^ERR_UNKNOWN_BUILTIN_MODULE$/.test(error.code)) {
    type = 'ModuleNotFoundError';
  }
  // The place of a syntax error in an ES module is kept apart from its stack.
  const { arrow_message_private_symbol: arrow } = internalBinding('util').privateSymbols;
  const stack = String(error.stack ?? '');
  const place = type === 'SyntaxError' ? (error[arrow] ?? '') : '';
  return encodeReport(type, String(error.message), stack.startsWith(place) ? stack : place + stack);
}

/** @param {(() => void) | undefined} onFatal */
function reportUncaughtErrors(onFatal) {
  const offerToProgram = node._fatalException;
  // Its frames took their name from the property that we take over.
  Object.defineProperty(offerToProgram, 'name', { value: '_fatalException' });
  node._fatalException = (/** @type {unknown} */ thrown, /** @type {boolean} */ fromPromise) => {
    const isHandled = apply(offerToProgram, process, [thrown, fromPromise]);
    if (!isHandled) {
      onFatal?.();
      try {
        writeFileSync(ERROR, describe(thrown));
      } catch {
        // Node is about to print it, and the program must not see us fail.
      }
    }
    return isHandled;
  };
}

/**
 * @param {string} type
 * @param {string} message
 */
function fail(type, message) {
  writeFileSync(ERROR, encodeReport(type, message, ''));
  writeSync(2, `${type}: ${message}\n`);
  process.exit(1);
}

/**
 * Skips stopping Node's threads and taking its heap apart, if no one could tell. Returns the
 * function to call when an uncaught error is about to be printed.
 */
function exitQuickly() {
  /** @type {{ exports: Record<string, Method> }} */
  const loaded = { exports: {} };
  process.dlopen(loaded, EXIT_ADDON);
  const addon = loaded.exports;
  addon.exitAtCleanUp(node[internalBinding('util').privateSymbols.exit_info_private_symbol]);

  // The program's own addons may have something to do at the end.
  let hasAddons = false;
  interceptOnce(process, 'dlopen', (dlopen, ...args) => {
    hasAddons = true;
    addon.cancel();
    return dlopen(...args);
  });
  const { reallyExit, _getActiveRequests: pendingRequests } = node;
  // Even an abrupt exit lets the thread pool finish.
  const isSafe = () => !hasAddons && pendingRequests().length === 0;
  node.reallyExit = asNative('reallyExit', (code) =>
    (isSafe() ? addon.exit : reallyExit)(code | 0),
  );
  return () => {
    if (isSafe()) addon.exitAfterError();
  };
}

// Functions

/**
 * Integers that a number cannot hold exactly become BigInts.
 * @param {string} text
 * @param {string} mark stands for a BigInt, so no data may contain it
 * @returns {unknown}
 */
function decodeInputs(text, mark) {
  if (!/\d{16}/.test(text)) return parse(text);
  let isInString = false;
  const marked = text.replace(/\\.|"|-?\d[\d.eE+-]{15,}/g, (token) => {
    if (token === '"') isInString = !isInString;
    const isBig = !isInString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isBig ? `"${mark}${token}"` : token;
  });
  return parse(marked, (_, value) =>
    typeof value === 'string' && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** What JSON.stringify would quietly turn into something else. */
const LOSSY_KINDS = [
  ArrayBuffer.isView,
  types.isAnyArrayBuffer,
  types.isBoxedPrimitive,
  types.isGeneratorObject,
  types.isMap,
  types.isMapIterator,
  types.isNativeError,
  types.isPromise,
  types.isRegExp,
  types.isSet,
  types.isSetIterator,
  types.isWeakMap,
  types.isWeakSet,
];

/**
 * @param {unknown} result
 * @param {string} mark stands for a BigInt, so no data may contain it
 */
function encodeResult(result, mark) {
  let hasBigInt = false;
  const text = stringify(result ?? null, function (key, value) {
    switch (typeof value) {
      case 'bigint':
        hasBigInt = true;
        return `${mark}${value}`;
      case 'number':
        if (Number.isFinite(value)) return value;
        throw new TypeError(`it holds ${value}`);
      case 'function':
      case 'symbol':
        throw new TypeError(`it holds a ${typeof value}`);
      case 'object':
        if (value === null) {
          if (types.isDate(this[key])) throw new TypeError('it holds an invalid Date');
        } else if (value.type === 'Buffer' && types.isUint8Array(this[key])) {
          throw new TypeError('it holds an instance of Buffer');
        } else if (!isPlain(value) && LOSSY_KINDS.some((isKind) => isKind(value))) {
          throw new TypeError(`it holds an instance of ${value.constructor?.name}`);
        }
    }
    return value;
  });
  if (!hasBigInt) return text ?? 'null';
  return text.replace(new RegExp(`"${mark}(-?\\d+)"`, 'g'), '$1');
}

/** @param {object} value */
function isPlain(value) {
  return Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
}

/** A test that throws does not hold. @param {() => unknown} test */
function holds(test) {
  try {
    return Boolean(test());
  } catch {
    return false;
  }
}

/** Calls a job's function once its file has run. */
class Call {
  /**
   * @param {string} name
   * @param {string} inputs
   * @param {string} mark
   */
  constructor(name, inputs, mark) {
    this.name = name;
    this.mark = mark;
    this.inputs = decodeInputs(inputs, mark);
    this.isMade = false;
    const isIdentifier =
      name === 'handler' ||
      (/^[\p{ID_Start}$_][\p{ID_Continue}$]*$/u.test(name) &&
        holds(() => new Function(`async () => { 'use strict'; let ${name}; }`)));
    // Only code in the file can see what it does not export, so this is added to its end. Finding
    // one of Node's own globals, such as `fetch`, does not count.
    const isOwn = name in globalThis ? ` && ${name} !== globalThis.${name}` : '';
    this.lookUp = isIdentifier ? `typeof ${name} === 'function'${isOwn} ? ${name} : null` : 'null';
  }

  afterCommonJs() {
    const { compileFunctionForCJSLoader } = internalBinding('contextify');
    interceptOnce(Module.prototype, '_compile', (compile, source, path, format) => {
      // Our addition must neither mend a syntax error nor show up in its message.
      const isCommonJs =
        format !== 'module' &&
        holds(() => !compileFunctionForCJSLoader(source, path, false, true).canParseAsESM);
      if (!isCommonJs) return compile(source, path, format);
      const main = Module._cache[path];
      // The file may itself return early.
      const ending = compile(`${source}\n;return { oncevm$: ${this.lookUp} };`, path, format);
      return process.nextTick(() => this.make(main.exports, ending?.oncevm$));
    });
  }

  /** @param {string} mainUrl */
  afterEsModule(mainUrl) {
    const utilities = builtin('internal/modules/esm/utils');
    const compile = utilities.compileSourceTextModule;
    utilities.compileSourceTextModule = (/** @type {any[]} */ ...[url, source, loader]) => {
      const unchanged = compile(url, source, loader);
      if (url !== mainUrl) return unchanged;
      return compile(url, `${source}\n;export const oncevm$ = ${this.lookUp};`, loader);
    };
    interceptOnce(esmLoader(), 'import', (load, url, parent, attributes, isMain) => {
      const loading = load(url, parent, attributes, isMain);
      if (!isMain) return loading;
      return loading.then((/** @type {any} */ exports) => {
        process.nextTick(() => this.make(exports, exports.oncevm$));
      });
    });
  }

  /**
   * @param {any} exports
   * @param {Method | null | undefined} topLevel
   */
  make(exports, topLevel) {
    // With --import, a CommonJS file passes through both loaders.
    if (this.isMade) return;
    this.isMade = true;
    const { name } = this;
    /** @param {any} it */
    const offers = (it) =>
      typeof it?.[name] === 'function' &&
      (Object.hasOwn(it, name) || !(name in Function.prototype));
    const owner = offers(exports) ? exports : !topLevel && [exports?.default].find(offers);
    const whole = typeof exports === 'function' && exports.name === name ? exports : undefined;
    const handler = owner ? owner[name] : (topLevel ?? whole);
    if (!handler) {
      fail('MissingHandler', `main.js has no function named ${inspect(name)}`);
      return;
    }
    Promise.resolve(apply(handler, owner || undefined, [this.inputs])).then(
      (result) => this.deliver(result),
      // As a rejected top-level await is: an uncaught exception, whatever the value.
      (error) => {
        builtin('internal/modules/run_main').runEntryPointWithESMLoader(() =>
          Promise.reject(error),
        );
      },
    );
  }

  /** @param {unknown} result */
  deliver(result) {
    let text;
    try {
      text = encodeResult(result, this.mark);
    } catch (error) {
      const reason = error instanceof Error ? error.message : inspect(error);
      fail('InvalidResult', `the result is not JSON: ${reason}`);
      return;
    }
    writeFileSync(RESULT, text);
  }
}

function esmLoader() {
  return builtin('internal/modules/esm/loader').getOrInitializeCascadedLoader();
}

// Helpers

const tools = {
  builtin,
  describe,
  encodeResult,
  esmLoader,
  forgetModulesIn,
  holds,
  internalBinding,
};

/** @param {string} name */
function loadHelper(name) {
  // By its whole path, or Node's cache of paths would keep it under another key.
  const helper = exposed(`${__dirname}/${name}`);
  forgetModulesIn(__dirname);
  return helper;
}

/** @returns {import('./cells.js')} */
function loadCells() {
  return new (loadHelper('cells.js'))(tools, loadHelper('cell_source.js')(builtin));
}

// Warming up

/**
 * Node reads an ES module with four trips to a thread pool that it must first start. This reads
 * it at once, but still from the event loop's poll phase, which fixes the order of its timers.
 * @param {string} path
 * @param {string} mainUrl
 */
function shortenEsmLoad(path, mainUrl) {
  const { port1, port2 } = new (builtin('internal/worker/io').MessageChannel)();
  let resume = () => {};
  port1.on('message', () => {
    port1.unref();
    resume();
  });
  port1.unref();
  interceptOnce(esmLoader(), 'load', (load, url, context) => {
    if (url !== mainUrl || process.mainModule) return load(url, context);
    port1.ref();
    port2.postMessage(null);
    return new Promise((resolve) => {
      resume = () => resolve(readFileSync(path, 'utf8'));
    }).then((source) => load(url, { ...context, source }));
  });
}

/** Runs the code that most jobs need, which V8 compiles only on first use. */
function rehearse() {
  const { Console } = builtin('console');
  const { Writable } = builtin('stream');
  const sink = new Writable({
    write: (/** @type {any[]} */ ...[, , done]) => done(),
  });
  const quiet = new Console(sink);
  const sample = { list: [1, 1.5, 'é', null, 2n ** 63n], date: new Date(), nested: { is: true } };
  quiet.log('%s %d', 'text', 2, sample, new Map([[1, new Set()]]), new Error(), Buffer.from('a'));
  quiet.error(2, (1234.5).toLocaleString(), new Date().toLocaleString(), 'a'.localeCompare('b'));
  for (const name of OUTPUTS) process[name].write('', () => {});
  describe(new Error());
  clearTimeout(setTimeout(() => {}));
  clearImmediate(setImmediate(() => {}));
  builtin('crypto').createHash('sha256').update('text').digest('hex');

  const [script, esModule] = [`${JOB_FOLDER}/script.js`, `${JOB_FOLDER}/module.js`];
  const source = 'import { escape } from "node:querystring"; export default await escape("a");';
  writeFileSync(script, 'require("node:fs"); require("path"); const handler = (it) => it;');
  writeFileSync(esModule, source);
  new Call('handler', encodeResult(sample, 'mark'), 'mark').afterCommonJs();
  Module._load(script, null, false);
  interceptOnce(esmLoader(), 'load', (load, url, context) => load(url, { ...context, source }));
  esmLoader().import(builtin('url').pathToFileURL(esModule).href, undefined, { __proto__: null });
  node._tickCallback();
  for (const path of [script, esModule, RESULT]) unlinkSync(path);
  forgetModulesIn(JOB_FOLDER);
}

/** What keeps the allocators from giving their spare memory back. @type {unknown[]} */
const anchors = [];

/** Leaves the stack, V8's heap and malloc some mapped memory to spare. */
function leaveMemoryToSpare() {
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
    for (const id of PRELOADED.trim().split(/\s+/)) builtin(id);
    forgetPackageFiles();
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
