// Mode `function`: finds the handler in a job's file, and delivers its result.
// Only Node's public API is used here.

'use strict';

const { writeFileSync } = require('node:fs');
const { registerHooks } = require('node:module');
const { pathToFileURL } = require('node:url');
const { inspect } = require('node:util');
const { JOB_DIR } = require('./agent.js');
const { decodeInputs, encodeResult } = require('./json.js');
const { fail } = require('./report.js');

const RESULT = `${JOB_DIR}/result`;
const COMMONJS_SCOPE = ['exports', 'require', 'module', '__filename', '__dirname'];
/** The global function that the line which we add to the file calls. */
const AT_END = 'oncevm$';
const { apply } = Reflect;
const { nextTick } = process;

/** @typedef {(...args: any[]) => any} Method */

/**
 * Gives the new source, or null to be asked again: a file that is not CommonJS is loaded twice.
 * @typedef {(source: string, isModule: boolean) => string | null} Edit
 */

/**
 * @typedef {object} Runtime
 * @property {(url: string, edit: Edit) => void} editMain changes a file as Node loads it
 * @property {(source: string) => boolean} isValidModule
 * @property {(error: unknown) => void} raise makes any value an uncaught exception
 */

/** @type {Runtime['editMain']} */
function editWithHooks(mainUrl, edit) {
  const hooks = registerHooks({
    load(url, context, nextLoad) {
      const loaded = nextLoad(url, context);
      if (url !== mainUrl) return loaded;
      const isModule = Boolean(loaded.format?.startsWith('module'));
      if (isModule && ![...context.conditions].includes('import')) return loaded;
      const source = edit(Buffer.from(/** @type {any} */ (loaded.source)).toString(), isModule);
      if (source === null) return loaded;
      hooks.deregister();
      return { ...loaded, source };
    },
  });
}

/** @param {() => unknown} compile */
function compiles(compile) {
  try {
    compile();
    return true;
  } catch {
    return false;
  }
}

/** Calls a job's function once its file has run. */
class Call {
  /**
   * @param {string} name
   * @param {string} inputs
   * @param {string} mark
   * @param {Runtime} runtime
   */
  constructor(name, inputs, mark, runtime) {
    this.name = name;
    this.mark = mark;
    this.runtime = runtime;
    this.inputs = decodeInputs(inputs, mark);
    this.hasRun = false;
    const isIdentifier =
      name === 'handler' ||
      (/^[\p{ID_Start}$_][\p{ID_Continue}$]*$/u.test(name) &&
        compiles(() => new Function(`async () => { 'use strict'; let ${name}; }`)));
    // Only code in the file can see what it does not export, so this is added to its end. Finding
    // one of Node's own globals, such as `fetch`, does not count.
    const isOwn = name in globalThis ? ` && ${name} !== globalThis.${name}` : '';
    this.lookUp = isIdentifier ? `typeof ${name} === 'function'${isOwn} ? ${name} : null` : 'null';
  }

  /** @param {string} path of the file that Node is about to run */
  after(path) {
    // Not earlier: `random.js` must be the first to load it.
    const { compileFunction } = require('node:vm');
    const url = pathToFileURL(path).href;
    // Our addition must neither fix a syntax error nor show up in its message.
    this.runtime.editMain(url, (source, isModule) => {
      if (!isModule) {
        const isCommonJs = compiles(() => compileFunction(source, COMMONJS_SCOPE));
        return isCommonJs ? source + this.commonJsEnding(path) : null;
      }
      return this.runtime.isValidModule(source) ? source + this.moduleEnding(url) : source;
    });
  }

  /** @param {string} path */
  commonJsEnding(path) {
    let main = require.cache[path];
    this.atEnd((topLevel) => {
      main ??= require.cache[path];
      this.make(main?.exports, topLevel);
    });
    // The file may return before its end. This comes after the ticks that it queues.
    nextTick(() => nextTick(() => main?.loaded && this.make(main.exports, null)));
    return `\n;${AT_END}(${this.lookUp});`;
  }

  /** @param {string} url */
  moduleEnding(url) {
    this.atEnd((topLevel, exports) => this.make(exports, topLevel));
    const own = `${AT_END}exports`;
    return `\n;import * as ${own} from "${url}"; ${AT_END}(${this.lookUp}, ${own});`;
  }

  /** @param {Method} callback */
  atEnd(callback) {
    const value = (/** @type {unknown[]} */ ...args) => nextTick(callback, ...args);
    Object.defineProperty(globalThis, AT_END, { value, configurable: true });
  }

  /**
   * @param {any} exports
   * @param {Method | null | undefined} topLevel
   */
  make(exports, topLevel) {
    if (this.hasRun) return;
    this.hasRun = true;
    Reflect.deleteProperty(globalThis, AT_END);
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
      this.runtime.raise,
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

module.exports = { Call, editWithHooks, RESULT };
