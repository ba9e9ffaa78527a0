// Compiles files and cells to JavaScript. Types are not checked.

'use strict';

const { SourceMap } = require('node:module');
const { dirname } = require('node:path');
const { pathToFileURL } = require('node:url');
const { findAlias, optionsFor } = require('./options.js');
const { isAsync, outlineOf, parse, withoutImportedTypes } = require('./outline.js');
const { checkOutput, throwSyntaxError } = require('./syntax_errors.js');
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
  if (mistake?.file) {
    const { line, character: column } = mistake.file.getLineAndCharacterOfPosition(
      mistake.start ?? 0,
    );
    const message = ts.flattenDiagnosticMessageText(mistake.messageText, '\n');
    throwSyntaxError(name, source, { line, column, length: mistake.length ?? 1, message });
  }
  const code = output.outputText.replace(/\/\/# sourceMappingURL=source\.js\.map$/, '');
  return { code, map: parseJson(output.sourceMapText ?? '') };
}

/**
 * @param {string} name for errors
 * @param {string} source
 * @param {boolean} isTsx
 * @param {import('typescript5').CompilerOptions} options
 * @param {boolean} asModule
 */
function compile(name, source, isTsx, options, asModule) {
  const { Force, Legacy } = ts.ModuleDetectionKind;
  const moduleDetection = asModule ? Force : Legacy;
  /** @param {import('typescript5').CompilerOptions} more */
  const emit = (more) => transpile(name, source, isTsx, { ...options, moduleDetection, ...more });
  // NodeNext makes CommonJS, but leaves `import()` as it is.
  const asCommonJs = () => emit({ module: ts.ModuleKind.NodeNext, verbatimModuleSyntax: false });
  const output = asModule ? emit({ module: ts.ModuleKind.Preserve }) : asCommonJs();
  checkOutput(name, source, output, asModule ? asCommonJs : undefined);
  return output;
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
  const text = asModule ? withoutImportedTypes(outline) : source;
  const options = optionsFor(dirname(path), source);
  let { code, map } = compile(path, text, outline.isTsx, options, asModule);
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
    const entry = cellMaps.get(name)?.findEntry(Number(line) - 1, Number(column) - 1);
    if (!entry || !('originalLine' in entry)) return whole;
    return `${name}:${entry.originalLine + 1}:${entry.originalColumn + 1}`;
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
  const isTsx = tree.languageVariant === ts.LanguageVariant.JSX;
  // A later cell may use an import that this one does not.
  const options = { ...optionsFor(directory, source), verbatimModuleSyntax: true };
  let { code, map } = compile(name, tree.text, isTsx, options, true);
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
