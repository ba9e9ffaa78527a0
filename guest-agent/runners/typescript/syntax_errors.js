// Reports a syntax error at its place in the user's source. Node maps only errors of running code.

'use strict';

const { SourceMap } = require('node:module');
const { compileFunction } = require('node:vm');

const COMMONJS_SCOPE = ['exports', 'require', 'module', '__filename', '__dirname'];

/** @typedef {{ line: number, column: number, length: number, message: string }} Mistake */
/** @typedef {{ code: string, map: import('node:module').SourceMapPayload }} Output */

/**
 * Throws an error that looks like Node's own.
 * @param {string} name
 * @param {string} source
 * @param {Mistake} mistake whose line and column count from 0
 */
function throwSyntaxError(name, source, { line, column, length, message }) {
  const text = source.split(/\r\n|[\r\n\u2028\u2029]/)[line] ?? '';
  const indent = text.slice(0, column).replace(/[^\t]/g, ' ');
  const marks = '^'.repeat(Math.max(1, Math.min(length, text.length - column)));
  const place = `${name}:${line + 1}`;
  const excerpt = `${place}\n${text}\n${indent}${marks}\n`;
  const stack = `${excerpt}\nSyntaxError: ${message}\n    at ${place}:${column + 1}`;
  throw Object.assign(new SyntaxError(message), { stack }); // node-do-not-add-exception-line
}

/**
 * @param {string} code with no `import` or `export` statement
 * @param {boolean} isModule
 * @returns {Mistake | undefined}
 */
function findMistake(code, isModule) {
  const body = code.replace(/^#!/, '//');
  try {
    if (isModule) {
      const inFunction = `async () => {\n${body.replaceAll('import.meta', 'import_meta')}\n}`;
      compileFunction(inFunction, [], { filename: 'code', lineOffset: -1 });
    } else {
      compileFunction(body, COMMONJS_SCOPE, { filename: 'code' });
    }
  } catch (/** @type {any} */ { stack, message }) {
    const [, line, indent, marks] = /^code:(\d+)\n.*\n(\s*?)(\^*)\n/.exec(stack) ?? [];
    if (line)
      return { line: Number(line) - 1, column: indent.length, length: marks.length, message };
  }
  return undefined;
}

/**
 * Throws for a mistake that the compiler lets through, such as a name that is declared twice.
 * @param {string} name
 * @param {string} source
 * @param {Output} output
 * @param {() => Output} [asCommonJs] for an ES module, which Node has no public way to check
 */
function checkOutput(name, source, output, asCommonJs) {
  if (asCommonJs) {
    // This quick test may see a mistake where there is none.
    const statements = /^(import |export [{*]).*;$|^export (default )?/gm;
    if (!findMistake(output.code.replace(statements, ''), true)) return;
  }
  const { code, map } = asCommonJs?.() ?? output;
  const mistake = findMistake(code, Boolean(asCommonJs));
  if (!mistake) return;
  const entry = new SourceMap(map).findEntry(mistake.line, mistake.column);
  if (!('originalLine' in entry)) return;
  const place = { line: entry.originalLine, column: entry.originalColumn };
  throwSyntaxError(name, source, { ...mistake, ...place });
}

module.exports = { checkOutput, throwSyntaxError };
