// Ordinary code that has broken other sandboxes. The first argument chooses the case.

const fs = require("node:fs");

const cases = {
  alternate() {
    for (let turn = 0; turn < 20; turn++) {
      process.stdout.write("o".repeat(50_000));
      process.stderr.write("e".repeat(50_000));
    }
  },
  write: () => process.stdout.write("x".repeat(Number(process.argv[3]))),
  sleep() {
    console.log("early");
    setTimeout(() => {}, 1_000_000);
  },
  coffee: () => process.stdout.write("☕".repeat(100_000)),
  bytes: () => process.stdout.write(Buffer.from([0x61, 0xff, 0x00, 0x62])),
  complain: () => console.error("warning"),
  count: () => console.log([...fs.readFileSync(0, "utf8")].length),
  background() {
    require("node:child_process").spawn("sleep", ["1000"], { stdio: "inherit" }).unref();
    console.log("hi");
  },
  kill: () => process.kill(process.pid, 15),
  exit: () => process.exit(143),
  hog() {
    console.log("early");
    for (const held = []; ; ) held.push(new Array(1_000_000).fill(1.5));
  },
  random: () => console.log(Math.random()),
  date: () => console.log(Math.floor(Date.now() / 1000)),
  system() {
    const net = require("node:net");
    const server = net.createServer((socket) => socket.end() && server.close());
    server.listen(8000, "localhost", () => net.connect(8000, "localhost").resume());
    fs.writeFileSync(`${require("node:os").homedir()}/x`, "");
    fs.writeFileSync("/dev/stderr", fs.readFileSync("/dev/stdin"));
    process.env.TZ = "Asia/Tokyo";
    console.log(new Date(0).getHours());
  },
};
cases[process.argv[2]]();
