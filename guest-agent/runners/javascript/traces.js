// Hides the runner from the program.

'use strict';

const { readdirSync } = require('node:fs');
const { hideOptions } = require('./agent.js');
const { BuiltinModule, builtin, internalBinding, Module, node } = require('./internals.js');

/** Undoes the options that started us. A worker thread inherits them, so it comes here too. */
function hideRunner() {
  hideOptions();
  const others = node._preload_modules.filter(
    (/** @type {string} */ it) => !it.startsWith(__dirname),
  );
  Object.defineProperty(process, '_preload_modules', { value: others });

  /** @param {string} id */
  const isPublic = (id) => !id.startsWith('internal/');
  const ids = [...BuiltinModule.map.keys()].filter(BuiltinModule.canBeRequiredByUsers);
  BuiltinModule.setRealmAllowRequireByUsers(ids.filter(isPublic));
  Module.builtinModules = Object.freeze(Module.builtinModules.filter(isPublic));
}

function hideOwnFrames() {
  const { prepareStackTraceCallback } = builtin('internal/errors');
  const isOurs = Object.create(null);
  // A cell's stack is cut at the frames of that file.
  for (const name of readdirSync(__dirname)) isOurs[`${__dirname}/${name}`] = name !== 'cells.js';
  internalBinding('errors').setPrepareStackTraceCallback(
    (/** @type {unknown} */ realm, /** @type {Error} */ error, /** @type {any[]} */ frames) => {
      const shown = [];
      for (let i = 0; i < frames.length; i++) {
        if (!isOurs[frames[i].getFileName()]) shown[shown.length] = frames[i];
      }
      return prepareStackTraceCallback(realm, error, shown);
    },
  );
}

module.exports = { hideOwnFrames, hideRunner };
