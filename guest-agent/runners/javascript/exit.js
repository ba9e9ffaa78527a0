// Reports a program's errors, and makes it exit quickly.

'use strict';

const { writeFileSync, writeSync } = require('node:fs');
const { inspect, types } = require('node:util');
const { asNative, interceptOnce, internalBinding, node } = require('./internals.js');

const ERROR = '/run/oncevm/job/error';
const EXIT_ADDON = '/usr/local/lib/oncevm/exit.node';
const MAX_REPORT_CHARS = 16_000;
const { stringify } = JSON;
const { apply } = Reflect;

/** @typedef {import('./internals.js').Method} Method */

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
  // The location of a syntax error in an ES module is kept apart from its stack.
  const { arrow_message_private_symbol: arrow } = internalBinding('util').privateSymbols;
  const stack = String(error.stack ?? '');
  const location = type === 'SyntaxError' ? (error[arrow] ?? '') : '';
  return encodeReport(
    type,
    String(error.message),
    stack.startsWith(location) ? stack : location + stack,
  );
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
 * Skips stopping Node's threads and freeing its heap, when that is unobservable. Returns the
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

module.exports = { describe, exitQuickly, fail, reportUncaughtErrors };
