// Mode `function`: finds the handler in a job's file, and delivers its result.

'use strict';

const { writeFileSync } = require('node:fs');
const { inspect } = require('node:util');
const { fail } = require('./exit.js');
const {
  builtin,
  esmLoader,
  tryTest,
  interceptOnce,
  internalBinding,
  Module,
} = require('./internals.js');
const { decodeInputs, encodeResult } = require('./json.js');

const RESULT = '/run/oncevm/job/result';
const { apply } = Reflect;

/** @typedef {import('./internals.js').Method} Method */

/** Calls a job's function once its file has run. */
class Call {
  /**
   * @param {string} name
   * @param {string} inputs
   * @param {string} mark
   */
  constructor(name, inputs, mark) {
    this.name = name;
    this.mark = mark;
    this.inputs = decodeInputs(inputs, mark);
    this.hasRun = false;
    const isIdentifier =
      name === 'handler' ||
      (/^[\p{ID_Start}$_][\p{ID_Continue}$]*$/u.test(name) &&
        tryTest(() => new Function(`async () => { 'use strict'; let ${name}; }`)));
    // Only code in the file can see what it does not export, so this is added to its end. Finding
    // one of Node's own globals, such as `fetch`, does not count.
    const isOwn = name in globalThis ? ` && ${name} !== globalThis.${name}` : '';
    this.lookUp = isIdentifier ? `typeof ${name} === 'function'${isOwn} ? ${name} : null` : 'null';
  }

  afterCommonJs() {
    const { compileFunctionForCJSLoader } = internalBinding('contextify');
    interceptOnce(Module.prototype, '_compile', (compile, source, path, format) => {
      // Our addition must neither fix a syntax error nor show up in its message.
      const isCommonJs =
        format !== 'module' &&
        tryTest(() => !compileFunctionForCJSLoader(source, path, false, true).canParseAsESM);
      if (!isCommonJs) return compile(source, path, format);
      const main = Module._cache[path];
      // The file may itself return early.
      const returned = compile(`${source}\n;return { oncevm$: ${this.lookUp} };`, path, format);
      return process.nextTick(() => this.make(main.exports, returned?.oncevm$));
    });
  }

  /** @param {string} mainUrl */
  afterEsModule(mainUrl) {
    const utilities = builtin('internal/modules/esm/utils');
    const compile = utilities.compileSourceTextModule;
    utilities.compileSourceTextModule = (/** @type {any[]} */ ...[url, source, loader]) => {
      const unchanged = compile(url, source, loader);
      if (url !== mainUrl) return unchanged;
      return compile(url, `${source}\n;export const oncevm$ = ${this.lookUp};`, loader);
    };
    interceptOnce(esmLoader(), 'import', (load, url, parent, attributes, isMain) => {
      const loading = load(url, parent, attributes, isMain);
      if (!isMain) return loading;
      return loading.then((/** @type {any} */ exports) => {
        process.nextTick(() => this.make(exports, exports.oncevm$));
      });
    });
  }

  /**
   * @param {any} exports
   * @param {Method | null | undefined} topLevel
   */
  make(exports, topLevel) {
    // With --import, a CommonJS file passes through both loaders.
    if (this.hasRun) return;
    this.hasRun = true;
    const { name } = this;
    /** @param {any} it */
    const offers = (it) =>
      typeof it?.[name] === 'function' &&
      (Object.hasOwn(it, name) || !(name in Function.prototype));
    const owner = offers(exports) ? exports : !topLevel && [exports?.default].find(offers);
    const whole = typeof exports === 'function' && exports.name === name ? exports : undefined;
    const handler = owner ? owner[name] : (topLevel ?? whole);
    if (!handler) {
      fail('MissingHandler', `the source has no function named ${inspect(name)}`);
      return;
    }
    Promise.resolve(apply(handler, owner || undefined, [this.inputs])).then(
      (result) => this.deliver(result),
      // As a rejected top-level await is: an uncaught exception, whatever the value.
      (error) => {
        builtin('internal/modules/run_main').runEntryPointWithESMLoader(() =>
          Promise.reject(error),
        );
      },
    );
  }

  /** @param {unknown} result */
  deliver(result) {
    let text;
    try {
      text = encodeResult(result, this.mark);
    } catch (error) {
      const reason = error instanceof Error ? error.message : inspect(error);
      fail('InvalidResult', `the result is not JSON: ${reason}`);
      return;
    }
    writeFileSync(RESULT, text);
  }
}

module.exports = { Call, RESULT };
