// attach.js SERVICE: starts a sandbox with a browser, and clicks a button in it with Playwright.
'use strict';

const { chromium } = require('playwright-core');

async function main(service) {
  const started = await fetch(`${service}/v1/sandboxes`, {
    method: 'POST',
    headers: { 'Content-Type': 'application/json' },
    body: JSON.stringify({ image: 'browser' }),
  });
  const port = `${service}/v1/sandboxes/${(await started.json()).id}/ports/9222`;
  const { webSocketDebuggerUrl } = await (await fetch(`${port}/json/version`)).json();
  const endpoint = port.replace('http', 'ws') + new URL(webSocketDebuggerUrl).pathname;

  const browser = await chromium.connectOverCDP(endpoint, { timeout: 0 });
  const page = await browser.newPage();
  page.setDefaultTimeout(300_000);
  await page.setContent('<button onclick="this.textContent = 6 * 7">Ask</button>');
  await page.click('button');
  console.log(await page.textContent('button'));
  await browser.close();
}

main(process.argv[2]);
