// Describes a program's error to the agent. Only Node's public API is used here.

'use strict';

const { writeFileSync, writeSync } = require('node:fs');
const { inspect, types } = require('node:util');
const { JOB_DIR } = require('./agent.js');

const MAX_REPORT_CHARS = 16_000;
const { stringify } = JSON;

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
    message: cut(message, MAX_REPORT_CHARS),
    // A long message comes before the frames.
    traceback: traceback.slice(-MAX_REPORT_CHARS).toWellFormed(),
  });
}

/**
 * @param {any} thrown
 * @param {symbol} [locationKey] where an ES module's syntax error has its location
 */
function describe(thrown, locationKey) {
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
  const isOurs = (/** @type {string} */ line) => /^ +at /.test(line) && line.includes(__dirname);
  const lines = String(error.stack ?? '').split('\n');
  const stack = lines.filter((line) => !isOurs(line)).join('\n');
  const location = type === 'SyntaxError' && locationKey ? (error[locationKey] ?? '') : '';
  return encodeReport(
    type,
    String(error.message),
    stack.startsWith(location) ? stack : location + stack,
  );
}

/** Reports an uncaught error. @param {() => string} description */
function report(description) {
  try {
    writeFileSync(`${JOB_DIR}/error`, description());
  } catch {
    // Node is about to print it, and the program must not see us fail.
  }
}

/**
 * @param {string} type
 * @param {string} message
 */
function fail(type, message) {
  report(() => encodeReport(type, message, ''));
  writeSync(2, `${type}: ${message}\n`);
  process.exit(1);
}

module.exports = { describe, fail, report };
