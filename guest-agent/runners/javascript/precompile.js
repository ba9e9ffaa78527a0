// The packages of a volume, found, read and compiled before the snapshot.
//
// None of their code runs until the program imports it. What a package sees as it loads, and what
// it changes, is therefore as after a cold start. The volume is read-only, so nothing goes stale.

'use strict';

const { readFileSync, statSync } = require('node:fs');
const { dirname } = require('node:path');
const { setImmediate } = require('node:timers');
const { fileURLToPath, pathToFileURL } = require('node:url');
const { setFlagsFromString } = require('node:v8');
const { builtin, esmLoader, internalBinding, Module } = require('./internals.js');
const versions = require('./versions.js');

const PACKAGES = '/opt/packages/';
// Compiled code takes several times as much of the guest's memory.
const MAX_SOURCE_BYTES = 12 << 20;
// A file that these miss is only slower to load.
const REQUIRE = /\brequire\(\s*["']([^"'\n]+)["']\s*\)/g;
const IMPORT = /\b(?:from|import)\s*\(?\s*["']([^"'\n]+)["']/g;
const { apply } = Reflect;
const { Promise: NativePromise } = globalThis;

/**
 * CommonJS files by path, and ES modules by URL. Each entry is used once.
 * @type {Record<string, { source: string, compiled: any } | undefined>}
 */
const files = Object.create(null);

/**
 * Resolving fills Node's caches, which saves the job those system calls.
 * @param {string} specifier
 * @param {string} parent
 * @param {boolean} isImport
 * @returns {string[]} its file, if that is in the volume
 */
function resolve(specifier, parent, isImport) {
  try {
    const path = isImport
      ? fileURLToPath(versions.resolveImport(specifier, pathToFileURL(parent).href))
      : Module.createRequire(parent).resolve(specifier);
    return path.startsWith(PACKAGES) && /\.[cm]?js$/.test(path) ? [path] : [];
  } catch {
    return [];
  }
}

/**
 * Compiles a file as Node's loaders would, and returns the files that it names.
 * @param {string} path
 */
function compileFile(path) {
  const source = readFileSync(path, 'utf8');
  const url = pathToFileURL(path);
  const { defaultGetFormatWithoutErrors } = builtin('internal/modules/esm/get_format');
  const isModule = defaultGetFormatWithoutErrors(url, { source }) === 'module';
  if (isModule) {
    files[url.href] = { source, compiled: versions.compileModule(url.href, source) };
  } else {
    const { compileFunctionForCJSLoader } = internalBinding('contextify');
    const compiled = compileFunctionForCJSLoader(source, path, false, false).function;
    files[path] = { source, compiled };
  }
  const specifiers = Array.from(source.matchAll(isModule ? IMPORT : REQUIRE), (it) => it[1]);
  return [...new Set(specifiers)].flatMap((it) => resolve(it, path, isModule));
}

/** @param {string[]} names */
function compilePackages(names) {
  // A package may have one file for `require` and another for `import`.
  const paths = new Set(
    names.flatMap((name) => [false, true].flatMap((it) => resolve(name, `${PACKAGES}-`, it))),
  );
  let budget = MAX_SOURCE_BYTES;
  // V8 would leave each inner function until its first call.
  setFlagsFromString('--no-lazy');
  for (const path of paths) {
    const { size } = statSync(path);
    if (size > budget) continue;
    budget -= size;
    try {
      for (const next of compileFile(path)) paths.add(next);
    } catch {
      // The program's own import will report it.
    }
  }
  setFlagsFromString('--lazy');
}

function serveCommonJs() {
  const { kIsExecuting, kModuleSource } = builtin('internal/modules/cjs/loader');
  const { makeRequireFunction } = builtin('internal/modules/helpers');
  const { prototype, wrap, wrapper } = Module;
  const { load, _compile: compile } = prototype;
  const head = wrapper[0];
  const fs = builtin('fs');
  const hooks = versions.loadHooks();
  const ownHooks = hooks.length;
  // Tools that transform modules change one of these.
  const isLoaderPatched = () =>
    hooks.length > ownHooks ||
    prototype._compile !== compile ||
    Module.wrap !== wrap ||
    Module.wrapper[0] !== head ||
    fs.readFileSync !== readFileSync;

  prototype.load = function (/** @type {string} */ path) {
    const file = files[path];
    files[path] = undefined;
    if (file && !isLoaderPatched() && !versions.mapsPackages()) {
      this[kModuleSource] ??= file.source;
      this._compile = (/** @type {any[]} */ ...args) => {
        delete this._compile;
        if (args[0] !== file.source || args[1] !== path) return apply(compile, this, args);
        const { exports } = this;
        const scope = [exports, makeRequireFunction(this), this, path, dirname(path)];
        this[kIsExecuting] = true;
        const result = apply(file.compiled, exports, scope);
        this[kIsExecuting] = false;
        return result;
      };
    }
    return apply(load, this, [path]);
  };
}

function serveEsModules() {
  const utilities = builtin('internal/modules/esm/utils');
  const compile = utilities.compileSourceTextModule;
  utilities.compileSourceTextModule = (/** @type {any[]} */ ...[url, source, ...rest]) => {
    const file = files[url];
    files[url] = undefined;
    const isSame = file?.source === source && !versions.mapsPackages();
    return isSame ? file?.compiled : compile(url, source, ...rest);
  };

  const prototype = Object.getPrototypeOf(esmLoader());
  const { load } = prototype;
  prototype.load = function (/** @type {string} */ url, /** @type {object} */ context) {
    const source = files[url]?.source;
    if (source === undefined) return apply(load, this, [url, context]);
    const loadKnown = () => apply(load, this, [url, { ...context, source }]);
    if (!versions.READS_ASYNCHRONOUSLY) return loadKnown();
    return new NativePromise((resume) => setImmediate(resume)).then(loadKnown);
  };
}

/** @param {string[]} names of the packages that the job asked for */
function precompile(names) {
  compilePackages(names);
  serveCommonJs();
  serveEsModules();
}

module.exports = precompile;
