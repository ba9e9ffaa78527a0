// Runs cells in the global scope, one after another. The event loop goes on between them.

'use strict';

const { openSync, readFileSync, readSync, writeFileSync, writeSync } = require('node:fs');
const { createRequire } = require('node:module');
// A cell may take this name for itself.
const process = require('node:process');
const { clearInterval, setImmediate, setInterval } = require('node:timers');
const { pathToFileURL } = require('node:url');
const { inspect, types } = require('node:util');
const { JOB_DIR } = require('./agent.js');
const { applyHeader } = require('./cell_header.js');
const rewrite = require('./cell_source.js');
const { describe } = require('./exit.js');
const { builtin, esmLoader, internalBinding } = require('./internals.js');
const { encodeResult } = require('./json.js');

const INTERRUPT_POLL_MS = 200;
const MAX_INTERVAL_WAIT_MS = 10_000;
const MAX_QUEUED_DISPLAYS = 100;
// A write of up to 4,096 bytes to a FIFO is atomic.
const MAX_INLINE_BYTES = 4000;
const RESULT_MARK = 'application/vnd.oncevm.result';
const { stringify } = JSON;
const { resourceUsage } = process;

/** Cuts a stack off below the last frame that is a cell's. @param {any} thrown */
function hideOwnFrames(thrown) {
  if (!types.isNativeError(thrown) || typeof thrown.stack !== 'string') return;
  const lines = thrown.stack.split('\n');
  const isOurs = (/** @type {string} */ line) => /^ +at .*(node:vm:|\/run\/oncevm\/)/.test(line);
  const first = lines.findIndex(isOurs);
  if (first >= 0) Reflect.set(thrown, 'stack', lines.slice(0, first).join('\n'));
}

/** @param {unknown} value */
function isPlainData(value) {
  if (typeof value !== 'object' || value === null) return false;
  return Array.isArray(value) || [Object.prototype, null].includes(Object.getPrototypeOf(value));
}

/**
 * @param {string} mime
 * @param {string | Uint8Array} content
 */
function encodeForm(mime, content) {
  if (mime.length > 100 || !/^[a-z\d][\w.+-]*\/[a-z\d][\w.+-]*$/i.test(mime)) {
    throw new TypeError(`${inspect(mime)} is not a media type such as 'text/html'`);
  }
  const bytes = Buffer.from(content);
  return Buffer.concat([Buffer.from(`${mime} ${bytes.length}\n`), bytes]);
}

/** Some of Node's globals, such as `crypto`, ignore an assignment. @param {string} name */
function makeAssignable(name) {
  if (Object.getOwnPropertyDescriptor(globalThis, name)?.get) {
    const value = Reflect.get(globalThis, name);
    Reflect.defineProperty(globalThis, name, { value, writable: true });
  }
}

/**
 * Gives SIGINT to Node's watchdog permanently. Starting it for each cell would leave gaps in which
 * the signal kills the process, or is kept for a later cell.
 * @param {any} contextify
 */
function keepWatchdog(contextify) {
  contextify.startSigintWatchdog();
  const emitter = /** @type {import('node:events')} */ (process);
  for (const listener of emitter.listeners('newListener')) {
    if (listener.name !== 'startListeningIfSignal') continue;
    emitter.off('newListener', /** @type {any} */ (listener));
    emitter.on('newListener', (name) => name === 'SIGINT' || listener(name));
  }
}

/** After a write that SIGINT interrupted, a stream would block all later ones. */
function unblockOutputs() {
  for (const stream of [process.stdout, process.stderr]) {
    Object.assign(Reflect.get(stream, '_writableState'), { writing: false, length: 0 });
  }
}

/**
 * Node's own `process.stdin` ends permanently with the first cell's input.
 * @param {typeof import('node:net').Socket} Socket
 * @param {() => number} currentCell
 */
function renewStdinForEachCell(Socket, currentCell) {
  const original = Object.getOwnPropertyDescriptor(process, 'stdin');
  /** @type {import('node:net').Socket | undefined} */
  let stream;
  let owner = 0;
  Object.defineProperty(process, 'stdin', {
    get() {
      if (stream && owner !== currentCell()) {
        stream.destroy();
        stream = Object.assign(new Socket({ fd: 0, writable: false }), { fd: 0 });
      }
      owner = currentCell();
      stream ??= original?.get?.call(process);
      return stream;
    },
  });
}

/** @returns {NodeJS.Timeout[]} */
function activeIntervals() {
  const intervals = [];
  for (const list of Object.values(builtin('internal/timers').timerListMap)) {
    for (let timer = list._idleNext; timer && timer !== list; timer = timer._idleNext) {
      if (timer._repeat && timer.hasRef()) intervals.push(timer);
    }
  }
  return intervals;
}

class Cells {
  /** @param {import('./start.js').Dialect['compileCell']} toJavaScript */
  constructor(toJavaScript = (source) => source) {
    this.toJavaScript = toJavaScript;
    this.contextify = internalBinding('contextify');
    this.count = 0;
    /** Ends the cell that is under way with an error. @type {((error: unknown) => void) | null} */
    this.abort = null;
    this.notes = this.seen = -1;
    this.mark = '';
    /** What was displayed between cells. @type {Buffer[]} */
    this.queued = [];
    this.cellPath = '';
    /** That of the cell under way. @type {import('./cell_header.js').Header | undefined} */
    this.header = undefined;
  }

  /** Runs code that V8 compiles only on first use. */
  warmUp() {
    rewrite('import a, { b } from "c"; const [d] = await a; class E {} d.at(1 + 1)');
    this.compile('1', '<warm-up>');
  }

  /**
   * @param {string} mark the prefix that marks a BigInt; no data may contain it
   * @param {boolean} isOnlyCell whether the run ends with this cell
   */
  serve(mark, isOnlyCell) {
    this.mark = mark;
    this.cellPath = `${process.cwd()}/[cell]`;
    this.notes = openSync(`${JOB_DIR}/notes`, 'w');
    this.seen = openSync(`${JOB_DIR}/seen`, 'r');
    Object.assign(globalThis, {
      require: createRequire(this.cellPath),
      display: (/** @type {any} */ value, mime = 'text/plain') => {
        const isContent = typeof value === 'string' || types.isUint8Array(value);
        const form = encodeForm(mime, isContent ? value : inspect(value));
        const hasData = this.header?.isRich && mime === 'text/plain';
        this.show(hasData ? Buffer.concat([...this.dataForms(value), form]) : form);
      },
    });
    keepWatchdog(this.contextify);
    process.on('uncaughtException', (error) => {
      if (this.abort) this.abort(error);
      else this.printError(error);
    });
    if (isOnlyCell) {
      this.run((exitCode) => (exitCode ? process.exit(exitCode) : this.finishPendingWork()));
      return;
    }
    const { Socket } = builtin('net');
    renewStdinForEachCell(Socket, () => this.count);
    const end = (/** @type {number} */ exitCode, /** @type {string=} */ result) => {
      const inline = result === undefined ? '' : ` =${result}`;
      writeSync(this.notes, `${exitCode} ${resourceUsage().maxRSS}${inline}\n`);
    };
    const runNext = (message = Buffer.alloc(0)) =>
      this.run(end, MAX_INLINE_BYTES, message[0] === 0x3d ? `${message.subarray(1)}` : undefined);
    new Socket({ fd: openSync(`${JOB_DIR}/next`, 'r'), writable: false }).on('data', runNext);
    runNext();
  }

  /** Lets Node exit as after a script, ignoring servers and intervals, which may never end. */
  finishPendingWork() {
    this.abort = (thrown) => {
      this.reportError(thrown);
      process.exit(1);
    };
    const { Server } = builtin('net');
    /** @type {Set<any>} */
    const abandoned = new Set();
    let waited = 0;
    const release = () => {
      for (const handle of /** @type {any} */ (process)._getActiveHandles()) {
        if (handle instanceof Server) handle.unref();
      }
      if (waited < MAX_INTERVAL_WAIT_MS) return;
      for (const timer of activeIntervals()) abandoned.add(timer.unref());
    };
    release();
    setInterval(() => {
      if (this.contextify.watchdogHasPendingSigint()) this.abort?.('The cell was interrupted');
      waited += INTERRUPT_POLL_MS;
      release();
    }, INTERRUPT_POLL_MS).unref();
    process.on('exit', () => {
      if ([...abandoned].every((timer) => timer._destroyed)) return;
      process.stderr.write('oncevm: the run ended with an interval still set; await its work\n');
    });
  }

  /** @param {unknown} thrown */
  printError(thrown) {
    unblockOutputs();
    hideOwnFrames(thrown);
    process.stderr.write(`Uncaught ${inspect(thrown)}\n`);
  }

  /** @param {unknown} thrown */
  reportError(thrown) {
    this.printError(thrown);
    writeFileSync(`${JOB_DIR}/error`, describe(thrown));
  }

  /**
   * @param {(exitCode: number, result?: string) => void} onEnd
   * @param {number} maxInline a longer result goes to its file, and not to `onEnd`
   * @param {string} [source] without it, the cell is in its file
   */
  async run(onEnd, maxInline = 0, source = undefined) {
    let exitCode = 0;
    let result;
    // The watchdog stops a script that is running, but only notes a signal while one waits.
    const poll = setInterval(() => {
      if (this.contextify.watchdogHasPendingSigint()) this.abort?.('The cell was interrupted');
    }, INTERRUPT_POLL_MS);
    try {
      const outcome = await new Promise((resolve, reject) => {
        this.abort = reject;
        for (const display of this.queued.splice(0)) this.send(display);
        this.evaluate(source ?? readFileSync(`${JOB_DIR}/inputs`, 'utf8')).then(resolve, reject);
      });
      // A rejection that nothing handles is noticed only after the microtasks.
      await new Promise((resolve, reject) => {
        this.abort = reject;
        setImmediate(resolve);
      });
      const text = this.encode(outcome);
      if (Buffer.byteLength(text) <= maxInline) result = text;
      else writeFileSync(`${JOB_DIR}/result`, text);
    } catch (thrown) {
      exitCode = 1;
      this.reportError(thrown);
    }
    clearInterval(poll);
    this.abort = null;
    this.header?.undo();
    this.header = undefined;
    onEnd(exitCode, result);
  }

  /** @param {string} source */
  async evaluate(source) {
    const filename = `<cell ${++this.count}>`;
    if (source.charCodeAt(0) === 1) [this.header, source] = applyHeader(source);
    let cell;
    try {
      cell = rewrite(this.toJavaScript(source, filename));
    } catch (/** @type {any} */ error) {
      if (error.loc) {
        const { line, column } = error.loc;
        const message = error.message.replace(/ \(\d+:\d+\)$/, '');
        const stack = `SyntaxError: ${message}\n    at ${filename}:${line}:${column + 1}`;
        throw Object.assign(new SyntaxError(message), { stack });
      }
      throw error;
    }
    cell.names.forEach(makeAssignable);
    const script = this.compile(cell.script, filename);
    // In this context, without a timeout or Node's own report, and until SIGINT.
    const completion = script.runInContext(null, -1, false, true, false);
    const value = cell.awaits ? (await completion)?.value : completion;
    return cell.hasResult ? value : undefined;
  }

  /**
   * The public class has no way to `import()` without a warning.
   * @param {string} script
   * @param {string} filename
   */
  compile(script, filename) {
    /** @type {(specifier: string, referrer: unknown, attributes: unknown) => unknown} */
    const load = (specifier, _, attributes) =>
      esmLoader().import(specifier, pathToFileURL(this.cellPath).href, attributes);
    const uncached = [undefined, false, undefined];
    const { makeContextifyScript } = builtin('internal/vm');
    return makeContextifyScript(script, filename, 0, 0, ...uncached, Symbol(filename), load);
  }

  /** The result's JSON, which is empty if there is none. @param {unknown} value */
  encode(value) {
    if (value === undefined) return '';
    if (this.header?.isRich) {
      const text = encodeForm('text/plain', typeof value === 'string' ? value : inspect(value));
      this.show(Buffer.concat([encodeForm(RESULT_MARK, ''), ...this.dataForms(value), text]));
      return '';
    }
    const encoded = this.asJson(value);
    const text = encoded ? '' : inspect(value);
    if (!encoded) this.show(encodeForm('text/plain', text));
    return encoded ?? stringify(text);
  }

  /** @param {unknown} value */
  asJson(value) {
    try {
      const text = encodeResult(value, this.mark);
      // The host refuses an integer beyond the range of a double.
      return /(^|[[,:])-?\d{309}/.test(text) ? undefined : text;
    } catch {
      return undefined;
    }
  }

  /** What a rich cell adds to a value's text. @param {unknown} value */
  dataForms(value) {
    const json = isPlainData(value) && this.asJson(value);
    return json ? [encodeForm('application/json', json)] : [];
  }

  /** @param {Buffer} display its forms, one after another */
  show(display) {
    if (this.abort) this.send(display);
    else if (this.queued.push(display) > MAX_QUEUED_DISPLAYS) this.queued.shift();
  }

  /** @param {Buffer} display */
  send(display) {
    writeFileSync(`${JOB_DIR}/display`, display);
    writeSync(this.notes, 'display\n');
    for (;;) {
      try {
        return readSync(this.seen, Buffer.alloc(1));
      } catch (/** @type {any} */ error) {
        if (error.code !== 'EINTR') throw error;
      }
    }
  }
}

module.exports = Cells;
