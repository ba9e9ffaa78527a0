// What the snapshot would otherwise freeze: random numbers, clocks and the environment.

'use strict';

const { asNative, builtin, internalBinding, Module } = require('./internals.js');

const { apply } = Reflect;

/** @typedef {import('./internals.js').Method} Method */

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

module.exports = { replaceClocks, replaceEnvironment, replaceRandom };
