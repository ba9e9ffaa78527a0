// Every `node` that starts in a sandbox preloads this file, through NODE_OPTIONS.

'use strict';

const { replaceRandom } = require('./random.js');

/** With --pending-deprecation, asking for a binding would print a warning. */
function takeContextify() {
  const { emitWarning } = process;
  process.emitWarning = () => {};
  try {
    return /** @type {any} */ (process).binding('contextify');
  } finally {
    process.emitWarning = emitWarning;
  }
}

try {
  const random = replaceRandom(takeContextify());
  random.seed();
  random.guardCaches();
} catch (/** @type {any} */ error) {
  // The program has forbidden addons, and must still run.
  if (error.code !== 'ERR_DLOPEN_DISABLED' && error.code !== 'ERR_ACCESS_DENIED') throw error;
}
for (const path of [__filename, `${__dirname}/random.js`]) delete require.cache[path];
