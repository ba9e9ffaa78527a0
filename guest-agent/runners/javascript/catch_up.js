// What the snapshot would otherwise freeze: the clocks and the environment.

'use strict';

const { asNative, builtin, internalBinding, Module } = require('./internals.js');

const { apply } = Reflect;

/** @typedef {import('./internals.js').Method} Method */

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

module.exports = { replaceClocks, replaceEnvironment };
