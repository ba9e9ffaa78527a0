// test_javascript.py starts the services, and runs this with their settings as its argument.
import assert from 'node:assert/strict';
import dns from 'node:dns';
import { mkdirSync, writeFileSync } from 'node:fs';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from '@e2b/code-interpreter';
import * as e2b from 'e2b';

const { weight, url, keys, byDomain, grantedPort, echoServer } = JSON.parse(process.argv[2]);
const LONG_TIMEOUT = 600_000;
const longTimeouts = { timeoutMs: LONG_TIMEOUT, requestTimeoutMs: LONG_TIMEOUT };
const lasting = { ...longTimeouts, timeoutMs: 3_600_000 };

// Node's fetch takes no proxy, so here the resolver keeps every request on loopback.
const lookup = dns.lookup;
dns.lookup = (name, options, callback) =>
  name.endsWith('.e2b.test')
    ? lookup('127.0.0.1', options, callback)
    : process.nextTick(callback, new Error(`tests may not reach ${name}`));

async function create(t, template = 'python', options = {}) {
  const box = await Sandbox.create(template, { ...lasting, ...options });
  t.after(() => box.kill());
  return box;
}

async function cell(box, code, options = {}) {
  const execution = await box.runCode(code, { ...longTimeouts, ...options });
  assert.equal(execution.error, undefined);
  return execution;
}

async function waitFor(condition) {
  const deadline = Date.now() + LONG_TIMEOUT;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, 'it never happened');
    await sleep(50);
  }
}

function buildGreeter(base) {
  mkdirSync('app');
  writeFileSync('app/name.txt', 'world\n');
  const start = 'read -r name </opt/app/name.txt; echo "$GREETING $name" >/tmp/started';
  const template = e2b
    .Template({ fileContextPath: '.' })
    .fromTemplate(base)
    .copy('app', '/opt/app')
    .setEnvs({ GREETING: 'hello' })
    .setStartCmd(start, e2b.waitForFile('/tmp/started'));
  return e2b.Template.build(template, 'js-greeter', { cpuCount: 1, memoryMB: 256 });
}

function light() {
  let box;
  before(async () => {
    const options = { envs: { FROM_SANDBOX: 'sandbox' }, metadata: { sdk: 'a b&c' } };
    box = await Sandbox.create('python', { ...lasting, ...options });
  });
  after(() => box.kill());

  test('a sandbox is described, listed and measured', async () => {
    const info = await box.getInfo();
    assert.deepEqual([info.state, info.metadata], ['running', { sdk: 'a b&c' }]);
    const listed = await Sandbox.list({ query: { metadata: info.metadata } }).nextItems();
    assert.deepEqual(
      listed.map((it) => it.sandboxId),
      [box.sandboxId],
    );
    await waitFor(async () => (await box.getMetrics()).some((it) => it.memUsed > 0));
  });

  test('a sandbox ends at its timeout', async (t) => {
    const brief = await create(t);
    assert.ok(await brief.isRunning());
    await brief.setTimeout(1000);
    await waitFor(async () => !(await brief.isRunning()));
    await assert.rejects(brief.files.list('/'), e2b.TimeoutError);
  });

  test('a pause, a snapshot and a fork keep variables', async (t) => {
    const original = await create(t);
    await cell(original, 'n = 42');
    assert.ok(await original.pause());
    assert.equal((await original.getInfo()).state, 'paused');
    const resumed = await Sandbox.connect(original.sandboxId, longTimeouts);
    const { snapshotId } = await resumed.createSnapshot();
    const [fork] = await resumed.fork({ count: 1 });
    t.after(() => fork.kill());
    for (const it of [resumed, fork, await create(t, snapshotId)]) {
      assert.equal((await cell(it, 'n += 1; n')).text, '43');
    }
    assert.ok(await Sandbox.deleteSnapshot(snapshotId));
  });

  test('a background command is attached to again, fed, and loses no output', async () => {
    const command = 'read -r n; echo "$FROM_SANDBOX $FROM_COMMAND $PWD" >&2; seq "$n"; exit 3';
    const options = { background: true, stdin: true, envs: { FROM_COMMAND: 'command' } };
    const started = await box.commands.run(command, { ...longTimeouts, ...options });
    await started.disconnect();
    assert.ok((await box.commands.list()).some((it) => it.pid === started.pid));

    const attached = await box.commands.connect(started.pid, longTimeouts);
    await box.commands.sendStdin(started.pid, '450000\n');
    const result = await attached.wait().catch((error) => error);
    assert.ok(result instanceof e2b.CommandExitError, result);
    assert.deepEqual([result.exitCode, result.stderr], [3, 'sandbox command /home/user\n']);
    const expected = Array.from({ length: 450_000 }, (_, n) => `${n + 1}\n`).join('');
    assert.ok(result.stdout === expected, `${result.stdout.length} of ${expected.length} bytes`);
    assert.equal(await box.commands.kill(started.pid), false);
  });

  test('a terminal is resized and typed at', async () => {
    let screen = '';
    const onData = (data) => {
      screen += Buffer.from(data);
    };
    const terminal = await box.pty.create({ ...longTimeouts, cols: 80, rows: 24, onData });
    await box.pty.resize(terminal.pid, { cols: 100, rows: 30 });
    await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'));
    await terminal.wait();
    assert.match(screen, /30 100\r\n/);
  });

  test('files are written, read, moved, watched and removed', async () => {
    assert.ok(await box.files.makeDir('files'));
    const events = [];
    const onEvent = (it) => events.push(`${it.type} ${it.name}`);
    const watch = await box.files.watchDir('files', onEvent, longTimeouts);

    const bytes = Uint8Array.from({ length: 100_000 }, (_, n) => n % 251);
    await box.files.write([
      { path: 'files/é.txt', data: 'ünïcode' },
      { path: 'files/bytes', data: bytes.buffer },
    ]);
    assert.equal(await box.files.read('files/é.txt'), 'ünïcode');
    const moved = await box.files.rename('files/bytes', 'files/moved');
    assert.deepEqual([moved.size, moved.owner, moved.type], [100_000, 'user', e2b.FileType.FILE]);
    assert.deepEqual(await box.files.read(moved.path, { format: 'bytes' }), bytes);
    await box.files.remove(moved.path);
    assert.deepEqual(
      (await box.files.list('files')).map((it) => it.name),
      ['é.txt'],
    );
    await assert.rejects(box.files.read(moved.path), e2b.FileNotFoundError);

    await waitFor(() => events.includes('remove moved'));
    assert.ok(events.includes('create é.txt'), events.join());
    await watch.stop();
  });

  test('signed URLs upload and download', async () => {
    const body = new FormData();
    body.append('file', new Blob(['by URL']), 'signed');
    const upload = await box.uploadUrl('signed', { useSignatureExpiration: 600 });
    assert.equal((await fetch(upload, { method: 'POST', body })).status, 200);
    assert.equal(await (await fetch(await box.downloadUrl('signed'))).text(), 'by URL');
    assert.equal((await fetch(upload)).status, 401);
  });

  test('git makes a repository', async (t) => {
    const { git, files } = await create(t, 'bash');
    await git.init('project', { ...longTimeouts, initialBranch: 'topic' });
    assert.equal(await files.read('project/.git/HEAD'), 'ref: refs/heads/topic\n');
  });

  test('cells give logs, rich results and errors', async () => {
    const code = `
import os
class Rich:
    def _repr_html_(self): return "<b>rich</b>"
print(os.environ["FROM_CELL"])
Rich()`;
    let streamed = '';
    const onStdout = (it) => {
      streamed += it.line;
    };
    const { results } = await cell(box, code, { envs: { FROM_CELL: 'cell' }, onStdout });
    assert.equal(streamed, 'cell\n');
    assert.deepEqual([results[0].html, results[0].isMainResult], ['<b>rich</b>', true]);
    const { error } = await box.runCode('1 / 0', longTimeouts);
    assert.deepEqual([error.name, error.value], ['ZeroDivisionError', 'division by zero']);
  });

  test('a context runs a second language', async () => {
    const context = await box.createCodeContext({ language: 'bash', cwd: '/tmp' });
    const { logs } = await cell(box, 'echo "$PWD"', { context });
    assert.equal(logs.stdout.join(''), '/tmp\n');
    await box.removeCodeContext(context);
    assert.ok((await box.listCodeContexts()).every((it) => it.id !== context.id));
  });

  // A build that succeeds ends in a boot, so that one is among the heavy tests.
  test('a build names a missing base', async () => {
    await assert.rejects(buildGreeter('no-such-base'), { name: 'BuildError', message: /no-such/ });
  });

  test('a port is reached by header, with its token', async () => {
    await cell(box, echoServer);
    const headers = { 'E2b-Sandbox-Id': box.sandboxId, 'E2b-Sandbox-Port': '8000' };
    assert.ok([401, 403].includes((await fetch(`${url}/page`, { headers })).status));
    headers['E2B-Traffic-Access-Token'] = box.trafficAccessToken;
    assert.match(await (await fetch(`${url}/page`, { headers })).text(), /^GET \/page /);
  });

  test('a domain alone reaches the API, the sandbox and its ports', async () => {
    const env = process.env;
    process.env = byDomain;
    try {
      const named = await Sandbox.create('python', lasting);
      await named.files.write('note', 'over TLS');
      assert.equal(await named.files.read('note'), 'over TLS');
      await cell(named, echoServer);
      const answer = await fetch(`https://${named.getHost(8000)}/page`);
      assert.match(await answer.text(), /^GET \/page /);
      assert.ok(await named.kill());
    } finally {
      process.env = env;
    }
  });

  test('a key opens only what its tenant has', async (t) => {
    await assert.rejects(Sandbox.create('python', { apiKey: 'e2b_0' }), e2b.AuthenticationError);
    await assert.rejects(Sandbox.connect(box.sandboxId, { apiKey: keys.other }), /not found/i);

    const code = `import socket; socket.create_connection(("127.0.0.1", ${grantedPort})).recv(1)`;
    const granted = await create(t, 'python', { apiKey: keys.connected });
    assert.equal((await cell(granted, code)).text, "b'h'");
    assert.equal((await box.runCode(code, longTimeouts)).error.name, 'ConnectionRefusedError');
  });

  test('what is not supported is refused by name', async () => {
    await assert.rejects(e2b.Volume.create('data'), /(400|501): .*volume/i);
    await assert.rejects(e2b.Secret.create('name', 'value'), /(400|501): .*secret/i);
    const network = { allowOut: ['greeter.e2b.test'] };
    await assert.rejects(Sandbox.create('python', { network }), /(400|501): .*allowOut/);
  });
}

function heavy() {
  test('a template has its files, variables and start command', async (t) => {
    const { templateId } = await buildGreeter('python');
    t.after(() => Sandbox.deleteSnapshot(templateId));
    const { files } = await create(t, 'js-greeter');
    assert.equal(await files.read('/tmp/started'), 'hello world\n');
  });

  test('the base template has Node', async (t) => {
    const box = await e2b.Sandbox.create(lasting);
    t.after(() => box.kill());
    assert.equal((await box.commands.run("node -p '6 * 7'", longTimeouts)).stdout, '42\n');
  });

  test("the interpreter's template plots, and runs TypeScript", async (t) => {
    const box = await Sandbox.create(lasting);
    t.after(() => box.kill());
    const plot = await cell(box, 'import matplotlib.pyplot as plt; plt.plot([1, 4]); plt.show()');
    assert.match(plot.results[0].png, /^iVBOR/);
    const typed = await cell(box, 'const n: number = 21; n * 2', { language: 'typescript' });
    assert.equal(typed.text, '42');
  });
}

describe(weight, { light, heavy }[weight]);
