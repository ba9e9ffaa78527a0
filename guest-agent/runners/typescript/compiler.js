// Compiles files and cells to JavaScript. Types are not checked.

'use strict';

const { SourceMap } = require('node:module');
const { dirname } = require('node:path');
const { pathToFileURL } = require('node:url');
const { findAlias, optionsFor } = require('./options.js');
const { isAsync, outlineOf, parse, withoutImportedTypes } = require('./outline.js');
const ts = require('./typescript.js');

const COMMONJS_NAMES = ['require', 'module', '__filename', '__dirname'];
const { parse: parseJson, stringify } = JSON;

/**
 * @typedef {object} Load
 * @property {boolean} [isImported] and not required
 * @property {boolean} [isInModulePackage]
 * @property {boolean} [isMain]
 */
/** @typedef {{ format: 'commonjs' | 'module', source: string }} Compiled */

/** Node loads some files twice. @type {Map<string, { source: string, compiled: Compiled }>} */
const files = new Map();
/** @type {Map<string, SourceMap>} */
const cellMaps = new Map();

/**
 * Throws an error that looks like Node's own.
 * @param {string} name
 * @param {import('typescript5').Diagnostic} diagnostic
 */
function throwSyntaxError(name, { file, start = 0, length = 1, messageText }) {
  const { line, character } = file?.getLineAndCharacterOfPosition(start) ?? {};
  const text = file?.text.split(/\r\n|[\r\n\u2028\u2029]/)[line ?? 0] ?? '';
  const indent = text.slice(0, character).replace(/[^\t]/g, ' ');
  const marks = '^'.repeat(Math.max(1, Math.min(length, text.length - indent.length)));
  const message = ts.flattenDiagnosticMessageText(messageText, '\n');
  const place = `${name}:${(line ?? 0) + 1}`;
  const stack = `${place}\n${text}\n${indent}${marks}\n\nSyntaxError: ${message}\n    at ${place}:${indent.length + 1}`;
  throw Object.assign(new SyntaxError(message), { stack }); // node-do-not-add-exception-line
}

/**
 * @param {string} name for errors
 * @param {string} source
 * @param {boolean} isTsx
 * @param {import('typescript5').CompilerOptions} compilerOptions
 */
function transpile(name, source, isTsx, compilerOptions) {
  const output = ts.transpileModule(source, {
    // The real extension would overrule the format.
    fileName: isTsx ? 'source.tsx' : 'source.ts',
    compilerOptions,
    reportDiagnostics: true,
    jsDocParsingMode: ts.JSDocParsingMode.ParseNone,
  });
  const mistake = output.diagnostics?.find((it) => it.file);
  if (mistake) throwSyntaxError(name, mistake);
  const code = output.outputText.replace(/\/\/# sourceMappingURL=source\.js\.map$/, '');
  return { code, map: parseJson(output.sourceMapText ?? '') };
}

/**
 * CommonJS forgives more, so a file is an ES module only if it or its importer needs that.
 * @param {string} path
 * @param {ReturnType<typeof outlineOf>} outline
 * @param {Load} load
 */
function isModule(path, outline, { isImported, isInModulePackage }) {
  if (path.endsWith('.mts') || path.endsWith('.cts')) return path.endsWith('.mts');
  if (outline.awaits || outline.usesImportMeta) return true;
  if (outline.assignsExports) return false;
  return (
    isInModulePackage ||
    (isImported && ts.isExternalModule(outline.tree)) ||
    [...COMMONJS_NAMES, 'exports'].some((name) => outline.values.has(name)) ||
    isAsync(outline)
  );
}

/**
 * A line that gives an ES module the names of CommonJS. It may come last, as imports are hoisted.
 * @param {string[]} names
 * @param {string} path
 * @param {boolean} isMain
 */
function importCommonJsNames(names, path, isMain) {
  if (names.length === 0) return '';
  const source = `import { createRequire } from 'node:module';
    export const __filename = ${stringify(path)}, __dirname = ${stringify(dirname(path))};
    export const require = createRequire(__filename);
    export const module = { filename: __filename, path: __dirname, exports: {}, require };
    if (${isMain}) require.main = module;`;
  return `import { ${names} } from "data:text/javascript,${encodeURIComponent(source)}";\n`;
}

/**
 * An ES module for a file that has run as CommonJS. Node's own would have the wrong default export.
 * @param {string} path
 * @param {object} exports
 * @returns {Compiled}
 */
function facadeFor(path, exports) {
  const lines = Object.keys(exports).map(
    (name, i) => `const _${i} = it[${stringify(name)}]; export { _${i} as ${stringify(name)} };`,
  );
  const head = `import { createRequire } from 'node:module';
    const it = createRequire(import.meta.url)(${stringify(path)});`;
  return { format: 'module', source: [head, ...lines].join('\n') };
}

/**
 * @param {string} path
 * @param {string} source
 * @param {Load} load
 * @returns {Compiled}
 */
function compileFile(path, source, load) {
  const known = files.get(path);
  if (known?.source === source) {
    const { exports } = require.cache[path] ?? {};
    const wasRequired = known.compiled.format === 'commonjs' && exports?.__esModule;
    return load.isImported && wasRequired ? facadeFor(path, exports) : known.compiled;
  }

  const outline = outlineOf(path, source);
  const asModule = isModule(path, outline, load);
  let { code, map } = transpile(
    path,
    asModule ? withoutImportedTypes(outline) : source,
    outline.isTsx,
    {
      ...optionsFor(dirname(path), source),
      // NodeNext makes CommonJS, but leaves `import()` as it is.
      module: asModule ? ts.ModuleKind.Preserve : ts.ModuleKind.NodeNext,
      moduleDetection: ts.ModuleDetectionKind[asModule ? 'Force' : 'Legacy'],
    },
  );
  if (asModule) {
    const names = COMMONJS_NAMES.filter((it) => code.includes(it) && !outline.values.has(it));
    code += importCommonJsNames(names, path, Boolean(load.isMain));
  }
  map = { ...map, sources: [pathToFileURL(path).href], sourcesContent: [source] };
  const inline = `data:application/json;base64,${Buffer.from(stringify(map)).toString('base64')}`;
  /** @type {Compiled} */
  const compiled = {
    format: asModule ? 'module' : 'commonjs',
    source: `${code}//# sourceMappingURL=${inline}`,
  };
  files.set(path, { source, compiled });
  return compiled;
}

/** Node applies source maps only to files. */
function mapCellsInStacks() {
  const format = Error.prepareStackTrace;
  /** @type {(whole: string, name: string, line: string, column: string) => string} */
  const original = (whole, name, line, column) => {
    const entry = cellMaps.get(name)?.findEntry(Number(line) - 1, Number(column) - 1) ?? {};
    if (!('originalLine' in entry)) return whole;
    return `${name}:${Number(entry.originalLine) + 1}:${Number(entry.originalColumn) + 1}`;
  };
  Error.prepareStackTrace = (error, frames) =>
    format(error, frames).replace(/(?<=^ +at .*)(<cell \d+>):(\d+):(\d+)/gm, original);
}

/**
 * @param {string} source
 * @param {string} name
 */
function compileCell(source, name, directory = process.cwd()) {
  // As in JavaScript, a cell that is all in braces is an object, if it can be.
  const inBraces = /^\s*\{[\s\S]*\}\s*$/.test(source);
  const object = inBraces ? /** @type {any} */ (parse(name, `(${source})`)) : undefined;
  const tree = object?.parseDiagnostics.length === 0 ? object : parse(name, source);
  let { code, map } = transpile(name, tree.text, tree.languageVariant === ts.LanguageVariant.JSX, {
    ...optionsFor(directory, source),
    module: ts.ModuleKind.Preserve,
    moduleDetection: ts.ModuleDetectionKind.Force,
    // A later cell may use an import that this one does not.
    verbatimModuleSyntax: true,
  });
  // An enum that is declared again would keep its old members.
  for (const { name } of tree.statements.filter(ts.isEnumDeclaration)) {
    code = code.replace(`var ${name.text};`, () => `var ${name.text} = void 0;`);
  }
  if (name.startsWith('<cell')) {
    if (cellMaps.size === 0) mapCellsInStacks();
    cellMaps.set(name, new SourceMap(map));
  }
  return code;
}

module.exports = { compileCell, compileFile, findAlias };
