// Finds the file that an import names, as TypeScript and bundlers do.

'use strict';

const { statSync } = require('node:fs');
const { createRequire, isBuiltin } = require('node:module');
const { dirname, resolve } = require('node:path');
const { pathToFileURL } = require('node:url');

/** @param {string} path */
function isTypeScript(path) {
  return ['.ts', '.tsx', '.mts', '.cts'].some((extension) => path.endsWith(extension));
}

/** @param {string} path */
function isFile(path) {
  try {
    return Boolean(statSync(path, { throwIfNoEntry: false })?.isFile());
  } catch {
    return false;
  }
}

/** The TypeScript files that `path` may stand for, the best first. @param {string} path */
function candidates(path) {
  if (isTypeScript(path)) return [path];
  if (/\.[cm]js$/.test(path)) return [`${path.slice(0, -2)}ts`];
  const stem = path.replace(/\.jsx?$/, '');
  const files = [`${stem}.ts`, `${stem}.tsx`];
  // A JavaScript file comes before a directory.
  return stem !== path ? files : [...files, `${path}.js`, `${path}/index.ts`, `${path}/index.tsx`];
}

/**
 * The project's own file that a specifier names, if Node might not choose it.
 * @param {string} specifier
 * @param {string} parent the path of the file that has the import
 * @param {(specifier: string, parent: string) => string | undefined} [findAlias]
 */
function findSource(specifier, parent, findAlias) {
  if (!/^(\.\.?(\/|$)|\/)/.test(specifier)) {
    return isBuiltin(specifier) ? undefined : findAlias?.(specifier, parent);
  }
  const isDirectory = /(^|\/)\.{0,2}$/.test(specifier);
  const path = resolve(dirname(parent), specifier, isDirectory ? 'index' : '');
  return candidates(path).find(isFile);
}

/**
 * For an import that Node could not resolve. A TypeScript file may be compiled to either kind of
 * module, so it can import all that either kind can.
 * @param {string} specifier
 * @param {string | undefined} parent
 * @param {Parameters<import('node:module').ResolveHookSync>[1]} context
 * @param {Parameters<import('node:module').ResolveHookSync>[2]} nextResolve
 */
function resolveLoosely(specifier, parent, context, nextResolve) {
  try {
    if (parent === undefined || !isTypeScript(parent)) {
      const source = findSource(specifier, parent ?? '/');
      return source ? nextResolve(asSpecifier(source, context), context) : undefined;
    }
    if (isImport(context)) {
      return nextResolve(asSpecifier(createRequire(parent).resolve(specifier), context), context);
    }
    return nextResolve(specifier, { ...context, conditions: [...context.conditions, 'import'] });
  } catch {
    return undefined;
  }
}

/** @param {{ conditions: Iterable<string> }} context */
function isImport({ conditions }) {
  return [...conditions].includes('import');
}

/**
 * `import` takes a URL, in which `#`, `?` and `%` have a meaning.
 * @param {string} path
 * @param {{ conditions: Iterable<string> }} context
 */
function asSpecifier(path, context) {
  return isImport(context) ? pathToFileURL(path).href : path;
}

module.exports = { asSpecifier, findSource, isImport, isTypeScript, resolveLoosely };
