// Rewrites a cell so that its declarations are globals, which a later cell may declare again.
// No line moves, so errors have the cell's own line numbers.

'use strict';

const { BuiltinModule, builtin } = require('./internals.js');

/** @typedef {[start: number, end: number, text: string]} Edit */

/** @param {any} pattern @returns {string[]} */
function namesIn(pattern) {
  if (!pattern) return [];
  if (pattern.type === 'Identifier') return [pattern.name];
  const parts = pattern.elements ??
    pattern.properties ?? [pattern.left ?? pattern.argument ?? pattern.value];
  return parts.flatMap(namesIn);
}

/** @param {any} declaration */
function asDynamicImport({ source, specifiers }) {
  const module = `await import(${source.raw})`;
  const bindings = specifiers.map((/** @type {any} */ { type, local, imported }) => {
    if (type === 'ImportNamespaceSpecifier') return `var ${local.name} = ${module};`;
    return `var { ${imported?.raw ?? imported?.name ?? 'default'}: ${local.name} } = ${module};`;
  });
  return bindings.join(' ') || `${module};`;
}

/**
 * @param {any} statement
 * @param {string} source
 * @returns {[names: string[], edits: Edit[]]}
 */
function globalize(statement, source) {
  const { type, start, end, id, kind, declarations, specifiers } = statement;
  /** @type {(at: number, text: string) => Edit} */
  const insert = (at, text) => [at, at, text];
  switch (type) {
    case 'VariableDeclaration': {
      const bare = declarations.filter((/** @type {any} */ it) => kind === 'let' && !it.init);
      return [
        declarations.flatMap((/** @type {any} */ it) => namesIn(it.id)),
        [
          [start, start + kind.length, 'var'.padEnd(kind.length)],
          ...bare.map((/** @type {any} */ it) => insert(it.end, '=void 0')),
        ],
      ];
    }
    case 'ClassDeclaration':
      return [[id.name], [insert(start, `var ${id.name} = `), insert(end, ';')]];
    case 'FunctionDeclaration':
      return [[id.name], []];
    case 'ImportDeclaration': {
      const newlines = source.slice(start, end).replace(/[^\n]/g, '');
      const names = specifiers.map((/** @type {any} */ it) => it.local.name);
      return [names, [[start, end, asDynamicImport(statement) + newlines]]];
    }
    default:
      return [[], []];
  }
}

/**
 * Stubs out the REPL, which this module requires only to report unfinished input. The REPL would
 * load `domain`, which changes every EventEmitter.
 */
function loadAwaitRewriter() {
  const repl = BuiltinModule.map.get('internal/repl');
  const { loaded, exports } = repl;
  Object.assign(repl, { loaded: true, exports: { Recoverable: SyntaxError } });
  const { processTopLevelAwait } = builtin('internal/repl/await');
  Object.assign(repl, { loaded, exports });
  return processTopLevelAwait;
}

const { Parser } = builtin('internal/deps/acorn/acorn/dist/acorn');
const processTopLevelAwait = loadAwaitRewriter();
const options = {
  ecmaVersion: 'latest',
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
};

/** A cell that is all in braces is an object, if it can be. @param {string} source */
function parse(source) {
  const text = source.replace(/^\uFEFF/, '').replace(/^#!/, '//');
  if (/^\s*\{[\s\S]*\}\s*$/.test(text)) {
    try {
      return { text: `(${text})`, tree: Parser.parse(`(${text})`, options) };
    } catch {
      // Then it is a block.
    }
  }
  return { text, tree: Parser.parse(text, options) };
}

/** If `awaits`, the script gives a promise of `{ value }`. @param {string} source */
function rewrite(source) {
  let { text, tree } = parse(source);
  /** @type {[string[], Edit[]][]} */
  const changes = tree.body.map((/** @type {unknown} */ it) => globalize(it, text));
  for (const [start, end, replacement] of changes.flatMap(([, edits]) => edits).reverse()) {
    text = text.slice(0, start) + replacement + text.slice(end);
  }
  // Node adds its own suffix to the last line, which may be a comment.
  const wrapped = text.includes('await') && processTopLevelAwait(`${text}\n`);
  return {
    script: wrapped || text,
    awaits: Boolean(wrapped),
    names: changes.flatMap(([names]) => names),
    hasResult: tree.body.at(-1)?.type === 'ExpressionStatement',
  };
}

module.exports = rewrite;
