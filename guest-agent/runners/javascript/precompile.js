// The packages of a volume, found, read and compiled before the snapshot.
//
// None of their code runs until the program imports it. What a package sees as it loads, and what
// it changes, is therefore as after a cold start. The volume is read-only, so nothing goes stale.

'use strict';

const { readFileSync, statSync } = require('node:fs');
/** @type {any} */
const Module = require('node:module');
const { dirname } = require('node:path');
const { setImmediate } = require('node:timers');
const { fileURLToPath, pathToFileURL } = require('node:url');
const { setFlagsFromString } = require('node:v8');

const PACKAGES = '/opt/packages/';
// Compiled code takes several times as much of the guest's memory.
const MAX_SOURCE_BYTES = 12 << 20;
// A file that these miss is only slower to load.
const REQUIRE = /\brequire\(\s*["']([^"'\n]+)["']\s*\)/g;
const IMPORT = /\b(?:from|import)\s*\(?\s*["']([^"'\n]+)["']/g;
const { apply } = Reflect;
const { Promise: NativePromise } = globalThis;

/** Provided by the runner. @type {typeof import('./internals.js')} */
let internals;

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
      ? fileURLToPath(
          internals.esmLoader().resolve(specifier, pathToFileURL(parent).href, { __proto__: null })
            .url,
        )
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
  const { defaultGetFormatWithoutErrors } = internals.builtin('internal/modules/esm/get_format');
  const isModule = defaultGetFormatWithoutErrors(url, { source }) === 'module';
  if (isModule) {
    const { compileSourceTextModule } = internals.builtin('internal/modules/esm/utils');
    files[url.href] = {
      source,
      compiled: compileSourceTextModule(url.href, source, internals.esmLoader()),
    };
  } else {
    const { compileFunctionForCJSLoader } = internals.internalBinding('contextify');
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

/** Node registers a file's source map as it compiles the file. */
function usesSourceMaps() {
  return /** @type {any} */ (process).sourceMapsEnabled;
}

function serveCommonJs() {
  const { kIsExecuting, kModuleSource } = internals.builtin('internal/modules/cjs/loader');
  const { makeRequireFunction } = internals.builtin('internal/modules/helpers');
  const { prototype, wrap, wrapper } = Module;
  const { load, _compile: compile } = prototype;
  const head = wrapper[0];
  const fs = internals.builtin('fs');
  // Tools that transform modules replace one of these.
  const isLoaderPatched = () =>
    prototype._compile !== compile ||
    Module.wrap !== wrap ||
    Module.wrapper[0] !== head ||
    fs.readFileSync !== readFileSync;

  prototype.load = function (/** @type {string} */ path) {
    const file = files[path];
    files[path] = undefined;
    if (file && !isLoaderPatched() && !usesSourceMaps()) {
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
  const utilities = internals.builtin('internal/modules/esm/utils');
  const compile = utilities.compileSourceTextModule;
  utilities.compileSourceTextModule = (/** @type {any[]} */ ...[url, source, loader]) => {
    const file = files[url];
    files[url] = undefined;
    const isSame = file?.source === source && loader && !usesSourceMaps();
    return isSame ? file?.compiled : compile(url, source, loader);
  };

  const prototype = Object.getPrototypeOf(internals.esmLoader());
  const { load } = prototype;
  prototype.load = function (/** @type {string} */ url, /** @type {object} */ context) {
    const source = files[url]?.source;
    if (source === undefined) return apply(load, this, [url, context]);
    // Reading the file would let the event loop turn.
    return new NativePromise((resume) => setImmediate(resume)).then(() =>
      apply(load, this, [url, { ...context, source }]),
    );
  };
}

/**
 * @param {string[]} names of the packages that the job asked for
 * @param {typeof internals} provided
 */
function precompile(names, provided) {
  internals = provided;
  compilePackages(names);
  serveCommonJs();
  serveEsModules();
}

module.exports = precompile;
