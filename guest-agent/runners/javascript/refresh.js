// Refreshes the state that a snapshot would otherwise freeze: the clocks and the environment.

'use strict';

const { setEnvironment } = require('./agent.js');
const { asNative, builtin, internalBinding, Module } = require('./internals.js');

const { apply } = Reflect;

/** @typedef {import('./internals.js').Method} Method */

/** Returns the function that makes the present moment the start of the process. */
function replaceClocks() {
  const { constants, milestones, now } = internalBinding('performance');
  const wallOrigin = constants.NODE_PERFORMANCE_MILESTONE_TIME_ORIGIN_TIMESTAMP;
  const realOrigin = milestones[constants.NODE_PERFORMANCE_MILESTONE_TIME_ORIGIN];
  let offset = 0;
  // Event was loaded before us, and keeps the real clock.
  const { prototype } = builtin('internal/event_target').Event;
  const stamp = /** @type {Method} */ (
    Object.getOwnPropertyDescriptor(prototype, 'timeStamp')?.get
  );
  Object.defineProperty(prototype, 'timeStamp', {
    get() {
      return apply(stamp, this, []) - offset;
    },
  });
  builtin('internal/perf/utils').now = () => now() - offset;
  process.uptime = asNative('uptime', () => (now() - offset) / 1e3);

  return () => {
    offset = now();
    // Milestones that have not been reached are -1.
    for (let i = 0; i < milestones.length; i++) {
      if (milestones[i] > 0) milestones[i] = realOrigin + offset * 1e6;
    }
    milestones[wallOrigin] = Date.now() * 1e3;
  };
}

/** @param {Record<string, string>} env */
function replaceEnvironment(env) {
  setEnvironment(env);
  Module._initPaths();
}

module.exports = { replaceClocks, replaceEnvironment };
