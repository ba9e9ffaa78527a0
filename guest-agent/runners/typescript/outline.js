// What the compiler must know about a file, and about those that it imports, to choose its format.

'use strict';

const { readFileSync } = require('node:fs');
const { findAlias } = require('./options.js');
const { findSource, isTypeScript } = require('./resolve.js');
const ts = require('./typescript.js');

/** @typedef {import('typescript5').Node} Node */
/** @typedef {import('typescript5').SourceFile} SourceFile */
/** @typedef {import('typescript5').ImportDeclaration} Import */
/** @typedef {import('typescript5').ExportDeclaration} Export */

/**
 * @typedef {object} Outline
 * @property {SourceFile} tree
 * @property {boolean} isTsx
 * @property {boolean} awaits at the top level
 * @property {boolean} usesImportMeta
 * @property {boolean} assignsExports as CommonJS does
 * @property {Set<string>} values the names that it declares outside functions, types apart
 */

/** @type {Map<string, Outline>} */
const outlines = new Map();
/** Files that are known not to be async. @type {Set<string>} */
const syncFiles = new Set();

/**
 * A job's source is always named main.ts, even if it has JSX.
 * @param {string} path
 * @param {string} source
 */
function parse(path, source) {
  const options = {
    languageVersion: ts.ScriptTarget.Latest,
    jsDocParsingMode: ts.JSDocParsingMode.ParseNone,
  };
  /** @type {(kind: import('typescript5').ScriptKind) => SourceFile} */
  const parseAs = (kind) => ts.createSourceFile(path, source, options, false, kind);
  const isValid = (/** @type {any} */ tree) => tree.parseDiagnostics.length === 0;
  const tree = parseAs(path.endsWith('.tsx') ? ts.ScriptKind.TSX : ts.ScriptKind.TS);
  if (isValid(tree)) return tree;
  const withJsx = parseAs(ts.ScriptKind.TSX);
  return isValid(withJsx) ? withJsx : tree;
}

/** @param {Node} node */
function isAwait(node) {
  const { AwaitUsing, BlockScoped } = ts.NodeFlags;
  return (
    ts.isAwaitExpression(node) ||
    // In a file with no import, `await (x)` and `await [x]` are parsed so.
    (ts.isIdentifier(node) && ts.identifierToKeywordKind(node) === ts.SyntaxKind.AwaitKeyword) ||
    (ts.isForOfStatement(node) && node.awaitModifier !== undefined) ||
    (ts.isVariableDeclarationList(node) && (node.flags & BlockScoped) === AwaitUsing)
  );
}

/** @param {Node} node */
function isExportsAssignment(node) {
  if (ts.isExportAssignment(node)) return Boolean(node.isExportEquals);
  if (!ts.isPropertyAccessExpression(node) || !ts.isIdentifier(node.expression)) return false;
  const owner = node.expression.text;
  return owner === 'exports' || (owner === 'module' && node.name.text === 'exports');
}

/** @param {Node} node */
function declaredValue(node) {
  const isValue =
    ts.isVariableDeclaration(node) ||
    ts.isBindingElement(node) ||
    ts.isFunctionDeclaration(node) ||
    ts.isClassDeclaration(node) ||
    ts.isEnumDeclaration(node) ||
    ts.isModuleDeclaration(node) ||
    ts.isImportClause(node) ||
    ts.isImportSpecifier(node) ||
    ts.isNamespaceImport(node) ||
    ts.isImportEqualsDeclaration(node);
  return isValue && node.name && ts.isIdentifier(node.name) ? node.name.text : undefined;
}

/**
 * @param {Node} node
 * @param {import('typescript5').SyntaxKind} keyword
 */
function hasModifier(node, keyword) {
  return ts.canHaveModifiers(node) && ts.getModifiers(node)?.some((it) => it.kind === keyword);
}

/** @param {string} path */
function outlineOf(path, source = readFileSync(path, 'utf8')) {
  const known = outlines.get(path);
  if (known?.tree.text === source) return known;
  const tree = parse(path, source);
  /** @type {Outline} */
  const outline = {
    tree,
    isTsx: tree.languageVariant === ts.LanguageVariant.JSX,
    awaits: false,
    usesImportMeta: false,
    assignsExports: false,
    values: new Set(),
  };
  /** @type {[node: Node, isTopLevel: boolean][]} */
  const pending = [[tree, true]];
  for (const [node, isTopLevel] of pending) {
    if (hasModifier(node, ts.SyntaxKind.DeclareKeyword)) continue;
    const name = isTopLevel && declaredValue(node);
    if (name) outline.values.add(name);
    outline.awaits ||= isTopLevel && isAwait(node);
    outline.usesImportMeta ||=
      ts.isMetaProperty(node) && node.keywordToken === ts.SyntaxKind.ImportKeyword;
    outline.assignsExports ||= isTopLevel && isExportsAssignment(node);
    const staysAtTop = isTopLevel && !ts.isFunctionLike(node) && !ts.isModuleBlock(node);
    const member = ts.isPropertyAccessExpression(node) || ts.isPropertyAssignment(node);
    ts.forEachChild(node, (child) => {
      if (!member || child !== node.name) pending.push([child, staysAtTop]);
    });
  }
  outlines.set(path, outline);
  syncFiles.delete(path);
  return outline;
}

/** @param {SourceFile} tree @returns {(Import | Export)[]} */
function linksOf(tree) {
  return tree.statements.filter((it) => ts.isImportDeclaration(it) || ts.isExportDeclaration(it));
}

/**
 * The TypeScript file that a statement imports from, if any.
 * @param {Import | Export} statement
 * @param {SourceFile} tree
 */
function targetOf({ moduleSpecifier }, tree) {
  if (!moduleSpecifier || !ts.isStringLiteral(moduleSpecifier)) return undefined;
  const path = findSource(moduleSpecifier.text, tree.fileName, findAlias);
  return path && isTypeScript(path) ? path : undefined;
}

/**
 * Whether a file, or one that it imports, awaits at the top level. `require` could not load it.
 * @param {Outline} start
 */
function isAsync(start) {
  const reached = new Map([[start.tree.fileName, start]]);
  for (const { tree, awaits } of reached.values()) {
    if (awaits) return true;
    if (syncFiles.has(tree.fileName)) continue;
    for (const link of linksOf(tree)) {
      const path = targetOf(link, tree);
      if (path && !reached.has(path)) reached.set(path, outlineOf(path));
    }
  }
  for (const path of reached.keys()) syncFiles.add(path);
  return false;
}

/**
 * Whether what a file exports under a name is only a type.
 * @param {string | undefined} path
 * @param {string} name
 * @param {Set<string>} seen
 * @returns {boolean}
 */
function exportsType(path, name, seen = new Set()) {
  if (!path || seen.has(`${name} ${path}`)) return false;
  seen.add(`${name} ${path}`);
  const { tree, values } = outlineOf(path);
  /** @type {(link: Import | Export, name: string) => boolean} */
  const follow = (link, name) => exportsType(targetOf(link, tree), name, seen);

  /** @param {string} local */
  function isType(local) {
    for (const link of linksOf(tree).filter(ts.isImportDeclaration)) {
      const found = specifiersOf(link).find((it) => it.name.text === local);
      if (found) return found.isTypeOnly || follow(link, originalName(found));
    }
    return !values.has(local);
  }

  const exports = linksOf(tree).filter(ts.isExportDeclaration);
  for (const link of exports) {
    const found = specifiersOf(link).find((it) => it.name.text === name);
    if (!found) continue;
    if (link.isTypeOnly || found.isTypeOnly) return true;
    return link.moduleSpecifier ? follow(link, originalName(found)) : isType(originalName(found));
  }
  const declarations = tree.statements.filter(
    (it) => ts.isInterfaceDeclaration(it) || ts.isTypeAliasDeclaration(it),
  );
  const declared = declarations.find((it) =>
    hasModifier(it, ts.SyntaxKind.DefaultKeyword) ? name === 'default' : it.name.text === name,
  );
  if (declared) return !values.has(declared.name.text);
  if (values.has(name)) return false;
  return exports.some((link) => !link.exportClause && follow(link, name));
}

/** @param {Import | Export} link */
function specifiersOf(link) {
  const list = ts.isImportDeclaration(link) ? link.importClause?.namedBindings : link.exportClause;
  return list && 'elements' in list ? [...list.elements] : [];
}

/** @param {ReturnType<typeof specifiersOf>[number]} specifier */
function originalName(specifier) {
  return (specifier.propertyName ?? specifier.name).text;
}

/**
 * The source, with spaces in place of the types that it takes from other files to export them, or
 * for decorators. A compiler that sees one file keeps those, and an ES module then fails to link.
 * @param {Outline} outline
 */
function withoutImportedTypes({ tree }) {
  let source = tree.text;
  const mayKeepImports = /^\s*(@|export\s*\{)/m.test(source);
  /** @type {Set<string>} */
  const removed = new Set();
  const links = linksOf(tree);
  const imports = mayKeepImports ? links.filter(ts.isImportDeclaration) : [];
  for (const link of [...imports, ...links.filter(ts.isExportDeclaration)]) {
    const target = targetOf(link, tree);
    const specifiers = specifiersOf(link);
    for (const [index, specifier] of specifiers.entries()) {
      const name = originalName(specifier);
      if (link.moduleSpecifier ? !exportsType(target, name) : !removed.has(name)) continue;
      if (ts.isImportDeclaration(link)) removed.add(specifier.name.text);
      const comma = /^\s*,/.exec(source.slice(specifier.end))?.[0].length ?? 0;
      const [start, end] = [specifier.pos, specifiers[index + 1]?.pos ?? specifier.end + comma];
      const blank = source.slice(start, end).replace(/[^\r\n]/g, ' ');
      source = source.slice(0, start) + blank + source.slice(end);
    }
  }
  return source;
}

module.exports = { isAsync, outlineOf, parse, withoutImportedTypes };
