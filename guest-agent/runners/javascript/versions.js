// All that differs between the versions of Node that `start.js` lists.

'use strict';

const { fileURLToPath } = require('node:url');
const { editWithHooks } = require('./call.js');
const { builtin, esmLoader, interceptOnce, Module } = require('./internals.js');

const MAJOR = Number.parseInt(process.versions.node, 10);
const esm = builtin('internal/modules/esm/utils');
const { compileSourceTextModule } = esm;

/** Whether `import` reads files on the thread pool, and so lets the event loop turn. */
const READS_ASYNCHRONOUSLY = MAJOR < 22;

/**
 * Compiles an ES module as `import` would.
 * @param {string} url
 * @param {string} source
 */
function compileModule(url, source) {
  const kind = MAJOR < 26 ? esmLoader() : esm.SourceTextModuleTypes.kUser;
  return compileSourceTextModule(url, source, kind);
}

/**
 * @param {string} specifier
 * @param {string} parentUrl
 * @returns {string}
 */
function resolveImport(specifier, parentUrl) {
  const args = MAJOR < 24 ? [specifier, parentUrl] : [parentUrl, { specifier }];
  return esmLoader().resolveSync(...args).url;
}

/** @returns {unknown[]} the list that `module.registerHooks` adds to */
function loadHooks() {
  return MAJOR < 22 ? [] : builtin('internal/modules/customization_hooks').loadHooks;
}

/** Whether Node registers the source maps of packages, which it does as it compiles them. */
function mapsPackages() {
  if (MAJOR < 22) return process.sourceMapsEnabled;
  const { enabled, nodeModules } = Module.getSourceMapsSupport();
  return enabled && nodeModules;
}

/** @type {import('./call.js').Runtime['editMain']} */
function editWithoutHooks(mainUrl, edit) {
  const mainPath = fileURLToPath(mainUrl);
  interceptOnce(Module.prototype, '_compile', (compile, source, path, format) => {
    const edited = path === mainPath && format !== 'module' ? edit(source, false) : null;
    return compile(edited ?? source, path, format);
  });
  const compile = esm.compileSourceTextModule;
  esm.compileSourceTextModule = (/** @type {any[]} */ ...[url, source, loader]) => {
    if (url !== mainUrl) return compile(url, source, loader);
    esm.compileSourceTextModule = compile;
    return compile(url, edit(source, true), loader);
  };
}

/** @type {import('./call.js').Runtime} */
const runtime = {
  editMain: MAJOR < 22 ? editWithoutHooks : editWithHooks,
  isValidModule(source) {
    try {
      return Boolean(compileModule('oncevm:check', source));
    } catch {
      return false;
    }
  },
  // As a rejected top-level await is.
  raise(error) {
    builtin('internal/modules/run_main').runEntryPointWithESMLoader(() => Promise.reject(error));
  },
};

module.exports = {
  compileModule,
  loadHooks,
  mapsPackages,
  READS_ASYNCHRONOUSLY,
  resolveImport,
  runtime,
};
