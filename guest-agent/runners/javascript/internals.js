// Access to Node's internal modules, and helpers for intercepting their methods.

'use strict';

/** @typedef {(...args: any[]) => any} Method */

/** Node's `process`, with the members that have no published type. @type {any} */
const node = process;

/** @type {any} */
const Module = module.constructor;
/** @type {(id: string) => any} */
const exposed = require;
const BuiltinModule = exposed('internal/modules/helpers').loadBuiltinModule('fs').constructor;
const internalBinding = takeInternalBinding();

/** Loads any of Node's modules, even after we have hidden the internal ones. @param {string} id */
function builtin(id) {
  return BuiltinModule.map.get(id).compileForInternalLoader();
}

/** Gets `internalBinding` from a test module, without that module's warning and two globals. */
function takeInternalBinding() {
  interceptOnce(process, 'emitWarning', () => {});
  const offered = builtin('internal/test/binding');
  for (const name of Object.keys(offered)) Reflect.deleteProperty(globalThis, name);
  return offered.internalBinding;
}

/**
 * Sends the next call of a method to `replacement`, having put the original back.
 * @param {any} owner
 * @param {string} name
 * @param {(original: Method, ...args: any[]) => unknown} replacement
 */
function interceptOnce(owner, name, replacement) {
  const original = owner[name];
  const isOwn = Object.hasOwn(owner, name);
  owner[name] = function (/** @type {unknown[]} */ ...args) {
    if (isOwn) owner[name] = original;
    else delete owner[name];
    return replacement(original.bind(this), ...args);
  };
}

/**
 * A bound function prints as native code, as the one that it stands in for does.
 * @param {string} name
 * @param {Method} body
 */
function asNative(name, body) {
  return Object.defineProperty(body.bind(undefined), 'name', { value: name });
}

function esmLoader() {
  return builtin('internal/modules/esm/loader').getOrInitializeCascadedLoader();
}

/** @param {string} directory */
function forgetModulesIn(directory) {
  for (const cache of [Module._cache, Module._pathCache]) {
    for (const key in cache) {
      if (key.includes(directory)) delete cache[key];
    }
  }
}

module.exports = {
  asNative,
  BuiltinModule,
  builtin,
  esmLoader,
  forgetModulesIn,
  interceptOnce,
  internalBinding,
  Module,
  node,
};
