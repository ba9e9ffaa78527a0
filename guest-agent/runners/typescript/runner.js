// The TypeScript runner: JavaScript's, with a compiler that has run before the snapshot.

'use strict';

const LIBRARY = '/usr/local/lib/oncevm/typescript';

/** @type {typeof import('./register.js')} */
const { loadCompiler } = require(`${LIBRARY}/register.js`);
/** @type {typeof import('../javascript/start.js')} */
const start = require(`${__dirname}/start.js`);

start({
  warmUp: (directory) => require('./samples.js')(directory, loadCompiler()),
  compileCell: (source, name) => loadCompiler().compileCell(source, name),
});
