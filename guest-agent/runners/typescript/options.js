// The compiler's options: those of the nearest tsconfig.json that change what a program does.

'use strict';

const { dirname } = require('node:path');
const ts = require('./typescript.js');

/** @typedef {import('typescript5').CompilerOptions} Options */

const LEGACY_DECORATORS = new RegExp(
  [
    /\b(Typed)?PropertyDescriptor\b|\b(Class|Method|Property|Parameter)Decorator\b/.source,
    /\bpropertyKey\b|\bdescriptor\.value\b|reflect-metadata/.source,
    // On a parameter.
    /[(,]\s*@\w/.source,
  ].join('|'),
);
const STANDARD_DECORATORS = /DecoratorContext\b|\bcontext\.(kind|name|addInitializer)\b/;

/** @type {Map<string, Options | undefined>} */
const byDirectory = new Map();

/** @param {string} directory */
function readProject(directory) {
  if (!byDirectory.has(directory)) {
    const file = ts.findConfigFile(directory, ts.sys.fileExists);
    const host = { ...ts.sys, readDirectory: () => [], onUnRecoverableConfigFileDiagnostic() {} };
    const project = file ? ts.getParsedCommandLineOfConfigFile(file, {}, host) : undefined;
    byDirectory.set(directory, project?.options);
  }
  return byDirectory.get(directory);
}

/**
 * @param {Options} project
 * @param {string} source
 */
function jsxFor({ jsx, jsxFactory }, source) {
  const { React, ReactJSX, ReactJSXDev } = ts.JsxEmit;
  if (jsx === React || jsx === ReactJSX || jsx === ReactJSXDev) return jsx;
  return jsxFactory || /@jsx\s|\bimport\s+(\*\s*as\s+)?React\b/.test(source) ? React : ReactJSX;
}

/**
 * @param {string} directory
 * @param {string} source
 * @returns {Options}
 */
function optionsFor(directory, source) {
  // Without a project, the code shows which of the two kinds of decorator it was written for.
  const project = readProject(directory) ?? {
    experimentalDecorators: LEGACY_DECORATORS.test(source) && !STANDARD_DECORATORS.test(source),
    emitDecoratorMetadata: source.includes('reflect-metadata'),
  };
  const { ES2022, ES2024, ES5 } = ts.ScriptTarget;
  const isRecent = [ts.ModuleKind.Node16, ts.ModuleKind.NodeNext].some(
    (kind) => kind === project.module,
  );
  const target = project.target ?? (isRecent ? ES2022 : ES5);
  return {
    // With ESNext, decorators would be left to V8, which lacks them.
    target: ES2024,
    esModuleInterop: true,
    sourceMap: true,
    useDefineForClassFields: project.useDefineForClassFields ?? target >= ES2022,
    experimentalDecorators: project.experimentalDecorators,
    emitDecoratorMetadata: project.experimentalDecorators && project.emitDecoratorMetadata,
    jsx: jsxFor(project, source),
    jsxFactory: project.jsxFactory,
    jsxFragmentFactory: project.jsxFragmentFactory,
    jsxImportSource: project.jsxImportSource,
  };
}

/**
 * The file that the project's `paths` or `baseUrl` give for a specifier.
 * @param {string} specifier
 * @param {string} parent
 */
function findAlias(specifier, parent) {
  const project = readProject(dirname(parent));
  if (!project?.paths && !project?.baseUrl) return undefined;
  const options = {
    ...project,
    moduleResolution: ts.ModuleResolutionKind.Bundler,
    noDtsResolution: true,
    resolveJsonModule: true,
    traceResolution: false,
  };
  const found = ts.resolveModuleName(specifier, parent, options, ts.sys).resolvedModule;
  return found?.isExternalLibraryImport ? undefined : found?.resolvedFileName;
}

module.exports = { findAlias, optionsFor };
