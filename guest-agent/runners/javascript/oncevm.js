// Calls the host functions that this run was granted.
'use strict';

const { connect } = require('node:net');

/** The call was refused, or the function failed. */
class CallError extends Error {
  name = 'CallError';
}

/**
 * Calls the function with any JSON value, and resolves to its result.
 * @param {string} name
 * @param {unknown} [input]
 * @returns {Promise<any>}
 */
async function call(name, input = null) {
  const port = process.env.ONCEVM_GATEWAY?.split(':').at(-1);
  if (!port) throw new CallError(`${name}: this run has no grants`);
  if (!/^[\w.-]+$/.test(name))
    throw new CallError(`${JSON.stringify(name)} is not a function's name`);
  const body = JSON.stringify(input);
  const head = `POST /call/${name} HTTP/1.1\r\nContent-Length: ${Buffer.byteLength(body)}`;
  const gateway = connect(Number(port), '127.0.0.1').setEncoding('utf8');
  let answer = '';
  let result;
  try {
    gateway.write(`${head}\r\n\r\n${body}`);
    for await (const text of gateway) answer += text;
    result = JSON.parse(answer.slice(answer.indexOf('\r\n\r\n')));
  } catch {
    throw new CallError(`${name}: the connection to the host broke`);
  }
  if (!answer.startsWith('HTTP/1.1 200')) throw new CallError(`${name}: ${result.error}`);
  return result;
}

module.exports = { call, CallError };
