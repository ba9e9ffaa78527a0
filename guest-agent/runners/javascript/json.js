// Inputs and results as JSON, with no silent loss of data.

'use strict';

const { types } = require('node:util');

const { parse, stringify } = JSON;

/**
 * Integers that a number cannot hold exactly become BigInts.
 * @param {string} text
 * @param {string} mark the prefix that marks a BigInt; no data may contain it
 * @returns {unknown}
 */
function decodeInputs(text, mark) {
  if (!/\d{16}/.test(text)) return parse(text);
  let isInString = false;
  const marked = text.replace(/\\.|"|-?\d[\d.eE+-]{15,}/g, (token) => {
    if (token === '"') isInString = !isInString;
    const isBig = !isInString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isBig ? `"${mark}${token}"` : token;
  });
  return parse(marked, (_, value) =>
    typeof value === 'string' && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** What JSON.stringify would quietly turn into something else. */
const LOSSY_KINDS = [
  ArrayBuffer.isView,
  types.isAnyArrayBuffer,
  types.isBoxedPrimitive,
  types.isGeneratorObject,
  types.isMap,
  types.isMapIterator,
  types.isNativeError,
  types.isPromise,
  types.isRegExp,
  types.isSet,
  types.isSetIterator,
  types.isWeakMap,
  types.isWeakSet,
];

/**
 * @param {unknown} result
 * @param {string} mark the prefix that marks a BigInt; no data may contain it
 */
function encodeResult(result, mark) {
  let hasBigInt = false;
  const text = stringify(result ?? null, function (key, value) {
    switch (typeof value) {
      case 'bigint':
        hasBigInt = true;
        return `${mark}${value}`;
      case 'number':
        if (Number.isFinite(value)) return value;
        throw new TypeError(`it holds ${value}`);
      case 'function':
      case 'symbol':
        throw new TypeError(`it holds a ${typeof value}`);
      case 'object':
        if (value === null) {
          if (types.isDate(this[key])) throw new TypeError('it holds an invalid Date');
        } else if (value.type === 'Buffer' && types.isUint8Array(this[key])) {
          throw new TypeError('it holds an instance of Buffer');
        } else if (!isPlain(value) && LOSSY_KINDS.some((isKind) => isKind(value))) {
          throw new TypeError(`it holds an instance of ${value.constructor?.name}`);
        }
    }
    return value;
  });
  if (!hasBigInt) return text ?? 'null';
  return text.replace(new RegExp(`"${mark}(-?\\d+)"`, 'g'), '$1');
}

/** @param {object} value */
function isPlain(value) {
  return Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
}

module.exports = { decodeInputs, encodeResult };
