import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { test } from "node:test";
import {
  AuthenticationError,
  CommandExitError,
  InvalidArgumentError,
  NotFoundError,
  TimeoutError,
} from "e2b";
import { create, eventually, patient, ramet, sh, withToken } from "./support.js";

const sandbox = await create({ envs: { A: "sandbox", B: "sandbox" } });
const { commands, pty } = sandbox;
const start = (command, options) => commands.run(command, { background: true, ...patient, ...options });

test("a command has its variables, directory and user", async () => {
  const show = 'echo "$A $B $(pwd) $(whoami)"';
  assert.equal(await sh(sandbox, show), "sandbox sandbox /home/user user");
  const options = { envs: { B: "it's $é" }, cwd: "/tmp", user: "root" };
  assert.equal(await sh(sandbox, show, options), "sandbox it's $é /tmp root");
  await assert.rejects(sh(sandbox, "id", { cwd: "/nowhere" }), InvalidArgumentError);
  await assert.rejects(sh(sandbox, "id", { user: "stranger" }), /no user "stranger"/);
});

test("a failure carries its status and both outputs", async () => {
  const error = await sh(sandbox, "echo out; echo err >&2; exit 3").catch((error) => error);
  assert.ok(error instanceof CommandExitError);
  assert.deepEqual([error.exitCode, error.stdout, error.stderr], [3, "out\n", "err\n"]);
});

test("input arrives whole and in order, and can be closed", async () => {
  const [handle, bytes] = [await start("md5sum", { stdin: true }), randomBytes(300_000)];
  await commands.sendStdin(handle.pid, bytes);
  await handle.sendStdin("end");
  await handle.closeStdin();
  const hash = createHash("md5").update(bytes).update("end").digest("hex");
  assert.equal((await handle.wait()).stdout, `${hash}  -\n`);
  await assert.rejects(commands.sendStdin(handle.pid, "late"), NotFoundError);
});

test("a background command is listed, and killed", async () => {
  const options = { envs: { C: "own" }, cwd: "/tmp" };
  const handle = await start("sleep 9999", options);
  const listed = { pid: handle.pid, cmd: "/bin/bash", args: ["-l", "-c", "sleep 9999"], ...options };
  assert.deepEqual(await commands.list(), [listed]);
  await assert.rejects(handle.sendStdin("unasked"), InvalidArgumentError);
  assert.equal(await handle.kill(), true);
  await assert.rejects(handle.wait(), { exitCode: 137 });
  assert.deepEqual(await commands.list(), []);
  assert.equal(await commands.kill(handle.pid), false);
});

test("a command outlives its client and a pause, and connecting gives only new output", async () => {
  const handle = await start("echo before; head -n 1", { stdin: true });
  await eventually(() => handle.stdout === "before\n");
  await sandbox.pause();
  await assert.rejects(handle.wait(), TimeoutError);
  await sandbox.connect(patient);
  const again = await commands.connect(handle.pid, patient);
  await again.sendStdin("after\n");
  assert.equal((await again.wait()).stdout, "after\n");
});

test("a timeout ends the command and its children", async () => {
  await assert.rejects(sh(sandbox, "sleep 7777 & wait", { timeoutMs: 2000 }), TimeoutError);
  await eventually(async () => (await sh(sandbox, "pidof sleep || true")) === "");
});

test("a terminal takes input and a new size, and is joined again and killed", async () => {
  let screen = "";
  const onData = (bytes) => (screen += Buffer.from(bytes));
  const type = (pid, text) => pty.sendInput(pid, Buffer.from(text));
  const first = await pty.create({ cols: 91, rows: 17, onData, envs: { C: "own" }, ...patient });
  await type(first.pid, 'echo "$(stty size) $TERM $C $(whoami)"\n');
  await eventually(() => screen.includes("17 91 xterm-256color own user"));
  await first.disconnect();

  const second = await pty.connect(first.pid, { onData, ...patient });
  await pty.resize(first.pid, { cols: 120, rows: 40 });
  await type(first.pid, "stty size\n");
  await eventually(() => screen.includes("40 120"));
  assert.equal(await pty.kill(first.pid), true);
  await assert.rejects(second.wait(), CommandExitError);
});

test("a token for one user reaches no command of another, and revoking it ends its stream", async () => {
  const { id, token } = ramet("token", "create", "--vm", sandbox.sandboxId, "--user", "user");
  const guest = withToken(sandbox.sandboxId, token);
  const ofRoot = await start("cat", { user: "root", stdin: true });
  const own = await guest.commands.run("sleep 9999", { background: true, ...patient });
  assert.deepEqual((await guest.commands.list()).map(({ pid }) => pid), [own.pid]);
  assert.equal(await guest.commands.kill(ofRoot.pid), false);
  await assert.rejects(guest.commands.connect(ofRoot.pid), NotFoundError);
  await assert.rejects(guest.commands.sendStdin(ofRoot.pid, "x"), NotFoundError);

  ramet("token", "revoke", id);
  await assert.rejects(own.wait(), AuthenticationError);
  await assert.rejects(guest.files.read("/etc/passwd"), AuthenticationError);
  await ofRoot.closeStdin();
  assert.equal((await ofRoot.wait()).stdout, "");
});
