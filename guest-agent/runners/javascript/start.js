// Chooses how to run the job: in this process, or in a plain Node if this one is unknown to us.

'use strict';

/** The major versions whose internals `in_place.js` has been tested with. */
const KNOWN_VERSIONS = [20, 22, 24, 26];

/**
 * What a language that is compiled to JavaScript adds to the runner.
 * @typedef {object} Dialect
 * @property {(directory: string) => void} [warmUp] may write files there, and must remove them
 * @property {(source: string, name: string) => string} [compileCell]
 */

/** @param {Dialect} dialect */
module.exports = (dialect) => {
  // It is unset in a worker thread, which inherits our options.
  const start = process.env.ONCEVM_RUNNER;
  if (KNOWN_VERSIONS.includes(Number.parseInt(process.versions.node, 10))) {
    require('./in_place.js')(start, dialect);
  } else {
    require('./plain.js')(start);
  }
};
