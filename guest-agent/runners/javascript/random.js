// Gives each VM its own random numbers: each clone of a snapshot, and each copy of a sandbox.
// It uses none of Node's internal modules, since it also runs in a plain `node`.

'use strict';

const ADDON = '/usr/local/lib/oncevm/random.node';
// More than Node keeps ready for randomInt and for randomUUID.
const CACHED_DRAWS = 2_048;
const { apply } = Reflect;

/** Makes OpenSSL draw from the kernel. Returns an array with the number of SIGURGs so far. */
function loadAddon() {
  const addon = { exports: new ArrayBuffer(0) };
  process.dlopen(addon, ADDON);
  return new Int32Array(addon.exports);
}

/**
 * Sets Math.random to a bound function, which prints as native code. The text of this function
 * also runs in `vm` contexts, so it must not use anything around it.
 * @param {() => number} draw
 */
function setMathRandom(draw) {
  const random = (() => draw()).bind(undefined);
  Math.random = /** @type {any} */ ({}).constructor.defineProperty(random, 'name', {
    value: 'random',
  });
}

/**
 * V8 takes no new seed for Math.random, so this replaces it with SFC32, here and in every context
 * made later. It must run before `node:vm` is loaded.
 * @param {any} contextify the binding behind `node:vm`
 */
function replaceRandom(contextify) {
  const signals = loadAddon();
  const state = new Int32Array(4);
  let handled = signals[0];

  const { makeContext } = contextify;
  contextify.makeContext = (/** @type {object} */ sandbox, /** @type {unknown[]} */ ...rest) => {
    const context = makeContext(sandbox, ...rest);
    // A Math in the sandbox hides the context's own.
    if (!hasSeed && (typeof sandbox !== 'object' || !('Math' in sandbox))) {
      runInContext(`(${setMathRandom})`, context ?? sandbox)(draw);
    }
    return context;
  };
  const { runInContext } = require('node:vm');
  const crypto = require('node:crypto');
  const { randomFillSync, randomInt, randomUUID } = crypto;

  function reseedIfForked() {
    if (handled === signals[0]) return;
    handled = signals[0];
    randomFillSync(state);
    for (let i = 0; i < CACHED_DRAWS; i++) {
      randomInt(2);
      randomUUID();
    }
  }

  function nextWord() {
    const word = (state[0] + state[1] + state[3]++) | 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = (state[2] + (state[2] << 3)) | 0;
    state[2] = (((state[2] << 21) | (state[2] >>> 11)) + word) | 0;
    return word;
  }

  function draw() {
    reseedIfForked();
    return ((nextWord() >>> 5) * 2 ** 26 + (nextWord() >>> 6)) / 2 ** 53;
  }

  const hasSeed = process.execArgv.some((it) => /^--random[-_]seed=-?[1-9]/.test(it));
  if (!hasSeed) setMathRandom(draw);

  return {
    /** @param {string} [hex] at least 32 digits. Without them, the kernel gives the seed. */
    seed(hex) {
      if (hex === undefined) randomFillSync(state);
      else state.set(state.map((_, i) => Number.parseInt(hex.slice(8 * i, 8 * i + 8), 16)));
    },

    /** Keeps a fork of a sandbox from reusing the random values that these functions cached. */
    guardCaches() {
      for (const [owner, name] of [
        [crypto, 'randomInt'],
        [crypto, 'randomUUID'],
        [crypto, 'randomUUIDv7'],
        [Object.getPrototypeOf(crypto.webcrypto), 'randomUUID'],
      ]) {
        if (!owner[name]) continue;
        owner[name] = new Proxy(owner[name], {
          apply(real, self, args) {
            reseedIfForked();
            return apply(real, self, args);
          },
        });
      }
    },
  };
}

module.exports = { replaceRandom };
