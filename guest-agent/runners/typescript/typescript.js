// The image's TypeScript compiler. A project's own version may have another API, or none.

'use strict';

/** @type {string} */
const COMPILER = '/opt/conda/lib/node_modules/typescript/lib/typescript.js';

/** @type {typeof import('typescript5')} */
const ts = require(COMPILER);
delete require.cache[COMPILER];

module.exports = ts;
