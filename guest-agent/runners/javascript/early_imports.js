// The packages of a volume, loaded before the snapshot.

'use strict';

const { spawnSync } = require('node:child_process');
const { closeSync, openSync, readdirSync, readFileSync, unlinkSync } = require('node:fs');
const Module = require('node:module');

const PACKAGES = '/opt/packages/';
const LONGEST_TRIAL_MS = 300_000;
const { parse, stringify } = JSON;

/**
 * What the runner lends.
 * @typedef {object} Tools
 * @property {(id: string) => any} builtin
 * @property {() => any} esmLoader
 * @property {(folder: string) => void} forgetModulesIn
 * @property {(test: () => unknown) => boolean} holds
 */

/** @typedef {{ args: string[], env: Record<string, string> | null }} Job */

/**
 * Loads files, and after each one writes a line with what it looked at. It stops at the first
 * whose early loading a program could notice. The text of this function runs in another process.
 * @param {string[]} files
 */
async function observeLoading(files) {
  const fs = require('node:fs');
  const seen = new Set();
  let isFit = true;
  /** @type {(owner: any, names: string[], note: () => unknown) => void} */
  const spy = (owner, names, note) => {
    for (const name of names) {
      owner[name] = new Proxy(owner[name], {
        apply(real, self, args) {
          note();
          return Reflect.apply(real, self, args);
        },
      });
    }
  };
  // Every clone would have the same numbers, and an addon cannot be unloaded.
  const refuse = () => {
    isFit = false;
  };
  const crypto = require('node:crypto');
  spy(Math, ['random'], refuse);
  spy(crypto, ['randomBytes', 'randomFillSync', 'randomInt', 'randomUUID'], refuse);
  spy(Object.getPrototypeOf(crypto.webcrypto), ['getRandomValues', 'randomUUID'], refuse);
  spy(process, ['dlopen', 'chdir'], refuse);
  spy(process, ['cwd'], () => seen.add('=files'));
  const { argv, env } = process;
  Object.defineProperty(process, 'argv', { get: () => seen.add('=args') && argv });
  /** @type {(method: 'get' | 'has') => (target: typeof env, name: string | symbol) => any} */
  const noting = (method) => (target, name) =>
    seen.add(String(name)) && Reflect[method](target, name);
  process.env = new Proxy(env, {
    get: noting('get'),
    has: noting('has'),
    set: (target, name, value) => Reflect.set(target, name, value),
    ownKeys: (target) => seen.add('=env') && Reflect.ownKeys(target),
  });
  const state = () => JSON.stringify([env, process.getActiveResourcesInfo(), fs.fstatSync(1).size]);
  const before = state();

  for (const file of files) {
    require(file);
    if (state() !== before) return;
    // Warnings are printed later.
    await new Promise(setImmediate);
    const os = require('node:os');
    if (!isFit || fs.fstatSync(1).size > 0 || os.freemem() < os.totalmem() / 2) return;
    fs.writeSync(3, `${JSON.stringify([...seen])}\n`);
  }
}

/**
 * Tries files in another process, since loading one can crash, hang or print. Returns those that
 * passed, and what they looked at.
 * @param {string[]} files
 */
function tryLoading(files) {
  const log = '/run/oncevm/job/trial';
  /** @type {string[]} */
  const passed = [];
  /** @type {string[]} */
  let seen = [];
  for (let rest = files; rest.length > 0; ) {
    const output = openSync(log, 'w');
    const all = stringify([...passed, ...rest]);
    const script = `(${observeLoading})(${all}).finally(() => process.reallyExit(0))`;
    const trial = spawnSync(process.execPath, ['-e', script], {
      stdio: ['ignore', output, output, 'pipe'],
      timeout: LONGEST_TRIAL_MS,
      killSignal: 'SIGKILL',
    });
    closeSync(output);
    unlinkSync(log);
    const lines = String(trial.output?.[3] ?? '')
      .split('\n')
      .slice(passed.length, -1);
    if (lines.length > 0) seen = parse(lines[lines.length - 1]);
    passed.push(...rest.slice(0, lines.length));
    rest = rest.slice(lines.length + 1);
  }
  return { passed, seen };
}

/**
 * Loads the job's packages. Returns the function that unloads them again if, for a job, their
 * loading might have gone otherwise.
 * @param {string[]} names
 * @param {Tools} tools
 */
function loadPackages(names, { builtin, esmLoader, forgetModulesIn, holds }) {
  const load = Module.createRequire(PACKAGES);
  const { defaultResolve } = builtin('internal/modules/esm/resolve');
  /** @type {((name: string) => string)[]} */
  const resolvers = [
    load.resolve,
    (name) =>
      builtin('url').fileURLToPath(defaultResolve(name, { parentURL: `file://${PACKAGES}` }).url),
  ];
  // A package may have one file for `require` and another for `import`.
  const files = names.flatMap((name) =>
    resolvers.filter((it) => holds(() => it(name).startsWith(PACKAGES))).map((it) => it(name)),
  );
  const { passed, seen } = tryLoading([...new Set(files)]);
  for (const file of passed) holds(() => load(file));
  const usual = { ...process.env };
  const workspace = process.cwd();

  return (/** @type {Job} */ { args, env }, /** @type {string} */ path) => {
    const source = seen.length > 0 ? readFileSync(path, 'utf8') : '';
    /** @param {string} it */
    const mayDiffer = (it) => {
      if (it === '=args') return args.length > 0;
      if (it === '=files') return readdirSync(workspace).length > 1;
      if (it === '=env') return env !== null;
      // A program may set a variable before it loads a package.
      return (env && env[it] !== usual[it]) || (source.includes('env') && source.includes(it));
    };
    if (!seen.some(mayDiffer)) return;
    forgetModulesIn(PACKAGES);
    esmLoader().loadCache.clear();
    builtin('internal/modules/esm/translators').cjsCache?.clear();
  };
}

module.exports = loadPackages;
