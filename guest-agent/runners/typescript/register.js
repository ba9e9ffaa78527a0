// Every `node` of the image preloads this file, which makes `require` and `import` take TypeScript.
// The compiler is loaded for the first file that needs it.

'use strict';

const { readFileSync } = require('node:fs');
const { registerHooks, setSourceMapsSupport } = require('node:module');
const { fileURLToPath } = require('node:url');
const { asSpecifier, findSource, isImport, isTypeScript, resolveLoosely } = require('./resolve.js');

/** @type {typeof import('./compiler.js') | undefined} */
let compiler;
/** @type {string | undefined} */
let mainUrl;

function loadCompiler() {
  if (compiler) return compiler;
  /** @type {typeof import('./compiler.js')} */
  const loaded = require('./compiler.js');
  compiler = loaded;
  // A warm start has loaded them sooner, and must not look different.
  for (const path of Object.keys(require.cache)) {
    if (path.startsWith(`${__dirname}/`) && path !== __filename) delete require.cache[path];
  }
  if (!process.sourceMapsEnabled) setSourceMapsSupport(true, { nodeModules: false });
  return loaded;
}

/** @type {import('node:module').ResolveHookSync} */
function resolve(specifier, context, nextResolve) {
  const { parentURL } = context;
  const parent = parentURL?.startsWith('file:') ? fileURLToPath(parentURL) : undefined;
  const isFromTypeScript = parent !== undefined && isTypeScript(parent);
  const source = isFromTypeScript && findSource(specifier, parent, loadCompiler().findAlias);
  let resolved;
  try {
    resolved = nextResolve(source ? asSpecifier(source, context) : specifier, context);
  } catch (error) {
    resolved = resolveLoosely(specifier, parent, context, nextResolve);
    if (!resolved) {
      // Otherwise the frames of the hooks would leave no room for the program's.
      if (error instanceof Error) Error.captureStackTrace(error, resolve);
      throw error; // node-do-not-add-exception-line
    }
  }
  if (parentURL === undefined) mainUrl = resolved.url;
  // An import of JSON needs no attribute, as it would not if the file were CommonJS.
  const isJson = isFromTypeScript && resolved.format === 'json';
  return isJson ? { ...resolved, importAttributes: { type: 'json' } } : resolved;
}

/** @type {import('node:module').LoadHookSync} */
function load(url, context, nextLoad) {
  const path = url.startsWith('file:') ? fileURLToPath(url) : '';
  if (!isTypeScript(path)) return nextLoad(url, context);
  const compiled = loadCompiler().compileFile(path, readFileSync(path, 'utf8'), {
    isImported: isImport(context),
    isInModulePackage: context.format?.startsWith('module'),
    isMain: url === mainUrl,
  });
  return { ...compiled, shortCircuit: true };
}

registerHooks({ resolve, load });
delete require.cache[`${__dirname}/resolve.js`];

module.exports = { loadCompiler };
