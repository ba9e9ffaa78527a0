// The line that may come before a cell's source: the byte 1, then words that hold for that cell.

'use strict';

// A cell may take these names for itself.
const { Buffer } = require('node:buffer');
const process = require('node:process');

/**
 * @typedef {object} Header
 * @property {boolean} isRich
 * @property {() => void} undo gives the variables their earlier values
 */

/**
 * @param {string} source
 * @returns {[header: Header, rest: string]}
 */
function applyHeader(source) {
  const [line] = source.split('\n', 1);
  const words = line.slice(1).split(' ');
  const { env } = process;
  /** @type {[name: string, value: string | undefined][]} */
  const replaced = [];
  for (const word of words.filter((it) => it.startsWith('env='))) {
    const [name, ...parts] = Buffer.from(word.slice('env='.length), 'hex').toString().split('=');
    replaced.unshift([name, Object.hasOwn(env, name) ? env[name] : undefined]);
    env[name] = parts.join('=');
  }
  const undo = () => {
    for (const [name, value] of replaced) {
      if (value === undefined) delete env[name];
      else env[name] = value;
    }
  };
  return [{ isRich: words.includes('rich'), undo }, source.slice(line.length + 1)];
}

module.exports = { applyHeader };
