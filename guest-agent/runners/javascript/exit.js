// Notices how a program ends, and makes it exit quickly.

'use strict';

const { asNative, interceptOnce, internalBinding, node } = require('./internals.js');
const { describe: describeWith, report } = require('./report.js');

const EXIT_ADDON = '/usr/local/lib/oncevm/exit.node';
const { apply } = Reflect;
const { privateSymbols } = internalBinding('util');

/** @typedef {import('./internals.js').Method} Method */

/** @param {unknown} thrown */
function describe(thrown) {
  return describeWith(thrown, privateSymbols.arrow_message_private_symbol);
}

/**
 * A listener would do, but programs could see and remove it.
 * @param {(() => void) | undefined} onFatal
 */
function reportUncaughtErrors(onFatal) {
  const offerToProgram = node._fatalException;
  // Its frames took their name from the property that we take over.
  Object.defineProperty(offerToProgram, 'name', { value: '_fatalException' });
  node._fatalException = (/** @type {unknown} */ thrown, /** @type {boolean} */ fromPromise) => {
    const isHandled = apply(offerToProgram, process, [thrown, fromPromise]);
    if (!isHandled) {
      onFatal?.();
      report(() => describe(thrown));
    }
    return isHandled;
  };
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
  addon.exitAtCleanUp(node[privateSymbols.exit_info_private_symbol]);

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

module.exports = { describe, exitQuickly, reportUncaughtErrors };
