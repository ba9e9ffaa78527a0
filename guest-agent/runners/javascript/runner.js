// The JavaScript runner. The agent starts a real `node main.js` that preloads this file.

'use strict';

require('./start.js')({});
