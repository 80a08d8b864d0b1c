import assert from "node:assert/strict";
import { get } from "node:http";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { AuthenticationError, Sandbox, SandboxNotFoundError, TimeoutError } from "e2b";
import { LONG, TEMPLATE, create, eventually, mine, patient, ramet, sh } from "./support.js";

const stateOf = (sandbox) => sandbox.getInfo().then(({ state }) => state, (error) => error.name);

test("a list is filtered and paged, newest first", async () => {
  const odd = { "a b&c": "d=é%20" };
  const [a, b, c] = [await create({ metadata: odd }), await create(), await create({ metadata: odd })];
  await b.pause();
  const ids = async (query, options) => {
    const [list, pages] = [Sandbox.list({ query: { metadata: mine, ...query }, ...options }), []];
    while (list.hasNext) pages.push((await list.nextItems()).map(({ sandboxId }) => sandboxId));
    return pages;
  };
  const [A, B, C] = [a.sandboxId, b.sandboxId, c.sandboxId];
  assert.deepEqual(await ids({}, { limit: 2 }), [[C, B], [A]]);
  assert.deepEqual(await ids({ template: TEMPLATE }, { order: "asc" }), [[A, B, C]]);
  assert.deepEqual(await ids({ metadata: { ...mine, ...odd } }), [[C, A]]);
  assert.deepEqual(await ids({ state: ["paused"] }), [[B]]);
  assert.deepEqual(await ids({ startedAfter: (await c.getInfo()).startedAt }), [[C]]);
  const { name, memoryMB, startedAt, endAt } = await a.getInfo();
  assert.deepEqual([name, memoryMB, Math.round((endAt - startedAt) / 1000)], [TEMPLATE, 128, LONG / 1000]);
  for (const sandbox of [a, b, c]) await sandbox.kill();
});

test("a timeout kills a sandbox, even a busy one", async () => {
  const sandbox = await create();
  assert.equal(ramet("vm", "inspect", sandbox.sandboxId).idleTimeoutSeconds, null);
  const command = await sandbox.commands.run("sleep 9999", { background: true, ...patient });
  await sandbox.setTimeout(1000);
  await assert.rejects(command.wait(), TimeoutError);
  await assert.rejects(sandbox.getInfo(), SandboxNotFoundError);
});

test("a sandbox that pauses at its timeout stays paused until it is connected to", async () => {
  const sandbox = await create({ lifecycle: { onTimeout: "pause" } });
  await sandbox.files.write("/dev/shm/memory", "kept");
  await sandbox.setTimeout(1000);
  await eventually(async () => (await stateOf(sandbox)) === "paused");
  assert.equal(await sandbox.isRunning(), false);
  assert.equal(await sandbox.pause(), false);
  await assert.rejects(sandbox.files.read("/dev/shm/memory"), TimeoutError);
  await sandbox.connect(patient);
  assert.equal(await sandbox.isRunning(), true);
  assert.equal(await sandbox.files.read("/dev/shm/memory"), "kept");
  await sandbox.kill();
});

test("with autoResume, a command resumes it", async () => {
  const sandbox = await create({ timeoutMs: 1000, lifecycle: { onTimeout: "pause", autoResume: true } });
  await eventually(async () => (await stateOf(sandbox)) === "paused");
  assert.equal(await sh(sandbox, "echo awake"), "awake");
  assert.equal(await stateOf(sandbox), "running");
  await sandbox.kill();
});

test("internet access is the VM's egress policy, and a port's host is the gateway's", async () => {
  const sandbox = await create();
  const egress = () => ramet("vm", "inspect", sandbox.sandboxId).network.egress;
  await sandbox.updateNetwork({ allowInternetAccess: false, allowOut: ["example.com"] });
  assert.deepEqual(egress(), { base: "none", allow: ["example.com"], deny: [] });
  await sandbox.updateNetwork({ denyOut: ["192.0.2.0/24"] });
  assert.deepEqual(egress(), { base: "internet", allow: [], deny: ["192.0.2.0/24"] });

  await sh(sandbox, "echo served >index.html; httpd -p 8080");
  const host = sandbox.getHost(8080);
  const to = { host: "127.0.0.1", port: new URL(`http://${host}`).port, headers: { host }, agent: false };
  const page = () => new Promise((resolve, reject) => get(to, resolve).on("error", reject)).then(text);
  await eventually(async () => (await page()) === "served\n");
  await sandbox.kill();
});

test("a sandbox that allows no public traffic opens its ports to its traffic token", async () => {
  const sandbox = await create({ network: { allowPublicTraffic: false } });
  await sh(sandbox, "echo served >index.html; httpd -p 8080");
  const host = sandbox.getHost(8080);
  const to = { host: "127.0.0.1", port: new URL(`http://${host}`).port, agent: false };
  const status = (headers) =>
    new Promise((resolve, reject) => {
      get({ ...to, headers: { host, ...headers } }, (reply) => resolve(reply.resume().statusCode)).on("error", reject);
    });
  await eventually(async () => (await status({ "e2b-traffic-access-token": sandbox.trafficAccessToken })) === 200);
  assert.equal(await status({}), 403);
  await sandbox.kill();
});

test("a wrong key, and what is not supported, are refused by name", async () => {
  await assert.rejects(create({ apiKey: "wrong" }), AuthenticationError);
  await assert.rejects(create({ volumeMounts: { "/data": "volume" } }), /400.*"volumeMounts"/);
  await assert.rejects(create({ network: { maskRequestHost: "a" } }), /400.*"network.maskRequestHost"/);
  await assert.rejects(Sandbox.getMetrics("any"), /501.*GET \/sandboxes\/any\/metrics/);
});
