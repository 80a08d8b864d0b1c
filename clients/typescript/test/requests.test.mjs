import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { test } from "node:test";
import * as sdk from "ramet";
import { Agent, setGlobalDispatcher } from "undici";
import { failure, hangUp, json, lines, serve } from "./server.mjs";

const { BadRequestError, BuildFailedError, ConnectionError, Errors, Ramet, RametError, VmNotFoundError } = sdk;
const keys = (requests) => new Set(requests.map(({ headers }) => headers["idempotency-key"]));

test("a request is repeated with one key after a cut, a busy daemon and a proxy's error", async (t) => {
  const half = (reply) => reply.writeHead(200, { "Content-Length": 99 }).write("{", () => reply.destroy());
  const proxy = (reply) => reply.writeHead(502).end("<html>");
  const { vm, requests } = await serve(t, [hangUp, half, failure(503, "SHUTTING_DOWN"), proxy, json({ exitCode: 0 })]);
  assert.equal((await vm.exec("true")).exitCode, 0);
  assert.deepEqual([requests.length, keys(requests).size], [5, 1]);
  await vm.exec("true");
  assert.equal(keys(requests).size, 2);
});

test("the repeats end with the last error", async (t) => {
  const { baseUrl, requests } = await serve(t, [failure(429, "NO_MEMORY")]);
  await assert.rejects(new Ramet({ baseUrl, maxRetries: 2, retryDelayMs: 1 }).vms.create(), sdk.NoMemoryError);
  assert.equal(requests.length, 3);
});

test("a refusal is typed, and is not repeated", async (t) => {
  const { vm, requests } = await serve(t, [failure(404, "VM_NOT_FOUND", "no VM vm-1")]);
  const error = await vm.suspend().catch((thrown) => thrown);
  assert.ok(error instanceof VmNotFoundError && error instanceof RametError && error instanceof Errors.VmDeletedError);
  assert.ok(!(error instanceof Errors.VmLimitExceededError));
  assert.deepEqual([error.name, error.code, error.status], ["VmNotFoundError", "VM_NOT_FOUND", 404]);
  assert.deepEqual([error.message, requests.length], ["VM_NOT_FOUND: no VM vm-1", 1]);
});

test("every code in the API's description has a class, and a new code is kept", () => {
  const require = createRequire(import.meta.url);
  for (const code of require("../../../docs/openapi.json").components.schemas.Code.enum) {
    assert.equal(Errors.errorFromJSON({ code, message: "" }).constructor.code, code);
  }
  assert.equal(Errors.errorFromJSON({ code: "NEW", message: "" }).code, "NEW");
  assert.equal(require("ramet").RametError, RametError);
});

test("some other server's reply is quoted", async (t) => {
  const { client } = await serve(t, [(reply) => reply.end("<html>")]);
  await assert.rejects(client.status(), { name: "ConnectionError", message: /not Ramet's.*<html>/ });
});

test("a daemon that does not answer is named", async (t) => {
  const { client, baseUrl } = await serve(t, [hangUp]);
  await assert.rejects(client.status(), (error) => error instanceof ConnectionError && error.message.includes(baseUrl));
});

test("an abort ends a request, and the wait before a repeat", async (t) => {
  for (const answer of [() => {}, hangUp]) {
    const stop = new AbortController();
    const abortSoon = (reply) => {
      answer(reply);
      setTimeout(() => stop.abort(new Error("enough")), 50);
    };
    const { baseUrl, requests } = await serve(t, [abortSoon]);
    const vm = new Ramet({ baseUrl, retryDelayMs: 10_000 }).vms.ref("a");
    await assert.rejects(vm.exec("true", { signal: stop.signal }), /enough/);
    assert.deepEqual(
      requests.map(({ body }) => body),
      [{ command: "true" }],
    );
  }
});

async function outlasts(t, ms) {
  const { baseUrl } = await serve(t, [(reply) => setTimeout(json({ exitCode: 7 }), ms, reply)]);
  assert.equal((await new Ramet({ baseUrl, maxRetries: 0 }).vms.ref("a").exec("sleep")).exitCode, 7);
}

test("the time limits of Node's own fetch do not apply", async (t) => {
  setGlobalDispatcher(new Agent({ headersTimeout: 1 }));
  await outlasts(t, 2500);
});

if (process.env.RAMET_TEST_ALL) test("a reply may take over five minutes", (t) => outlasts(t, 310_000));

test("a user's text stays one segment of a route, or one value of a query", async (t) => {
  const { client, vm, requests } = await serve(t, [json({ vms: [], content: "", encoding: "utf8" })]);
  await client.vms.ref("a/../b?c#d").getInfo();
  await client.vms.ref("snapshots").getInfo();
  await vm.fs.readFile("/tmp/../a b%2F?é");
  await vm.fs.readFile("/.");
  await client.vms.list({ labels: { a: "1&b=2", c: "+" } });
  assert.deepEqual(
    requests.map(({ url }) => url),
    [
      "/v1/vms/a%2F..%2Fb%3Fc%23d",
      "/v1/vms/%73napshots",
      "/v1/vms/vm-1/files/%2Ftmp%2F..%2Fa%20b%252F%3F%C3%A9",
      "/v1/vms/vm-1/files/%2F.",
      "/v1/vms?label=a%3D1%26b%3D2&label=c%3D%2B",
    ],
  );
});

test("what would lead to another route, header or host is never sent", async (t) => {
  const { client, vm, requests } = await serve(t, [json({})]);
  for (const vmId of ["", ".", "..", undefined]) await assert.rejects(client.vms.delete({ vmId }), BadRequestError);
  await assert.rejects(vm.fs.remove("", true), BadRequestError);
  await assert.rejects(client.fetch("0/v1/vms"), BadRequestError);
  for (const username of ["a\r\nX: y", "", undefined]) assert.throws(() => vm.user({ username }), BadRequestError);
  assert.deepEqual(requests, []);
});

test("a relative path starts where commands do", async (t) => {
  const { vm, requests } = await serve(t, [json({}), json({})]);
  await vm.user("ada").fs.remove("tmp", { recursive: true });
  await vm.user("ada").fs.writeTextFile("~/x", "");
  assert.deepEqual(
    requests.map(({ url }) => url),
    ["/v1/vms/vm-1/files/.%2Ftmp?recursive=true", "/v1/vms/vm-1/files/~%2Fx"],
  );
  assert.deepEqual(
    requests.map(({ headers }) => headers["x-freestyle-vm-linux-user-id"]),
    ["ada", "ada"],
  );
});

test("a missing file is told from a missing VM", async (t) => {
  const { vm } = await serve(t, [failure(404, "NOT_FOUND"), failure(404, "VM_NOT_FOUND")]);
  assert.equal(await vm.fs.exists("/a"), false);
  await assert.rejects(vm.fs.exists("/a"), VmNotFoundError);
});

test("a list has every page, unless it has a limit", async (t) => {
  const page = (reply, { url }) => json(url.includes("cursor=c") ? { vms: [2] } : { vms: [1], nextCursor: "c" })(reply);
  const { client } = await serve(t, [page]);
  assert.deepEqual((await client.vms.list()).vms, [1, 2]);
  assert.deepEqual(await client.vms.list({ limit: 1 }), { vms: [1], nextCursor: "c" });
});

test("one fork is also given as vm, and two are not", async (t) => {
  const { vm } = await serve(t, [json({ forks: [{ id: "a" }] }), json({ forks: [{ id: "b" }, { id: "c" }] })]);
  const one = await vm.fork();
  assert.deepEqual([one.vmId, one.vm.vmId, one.forks[0].vm.vmId], ["a", "a", "a"]);
  const two = await vm.fork({ count: 2 });
  assert.deepEqual([two.forks.map((fork) => fork.vm.vmId), "vm" in two], [["b", "c"], false]);
});

test("a build is logged, taken up again after a cut, and fails with its own error", async (t) => {
  const layer = { type: "layer", state: "building", title: "files" };
  const done = { type: "done", result: { id: "vm-2" } };
  const failed = { type: "failed", code: "BUILD_FAILED", message: "exit 1" };
  const { client, requests } = await serve(t, [
    lines(layer),
    lines({ type: "output", text: "é\n" }, done),
    lines(failed),
  ]);
  const logged = [];
  assert.equal((await client.vms.create({ logger: (line) => logged.push(line) })).vmId, "vm-2");
  assert.deepEqual([logged, keys(requests).size], [["building: files", "é"], 1]);
  await assert.rejects(client.vms.create({ logger() {} }), BuildFailedError);
});

test("a watch ends quietly at its time or when it is closed, and loudly otherwise", async (t) => {
  const change = { eventType: "create", filename: "a" };
  const end = { eventType: "end", filename: "", message: "over" };
  const open = (reply) => reply.flushHeaders();
  const { vm } = await serve(t, [lines(change, end), open, lines({ ...end, code: "VM_GONE" }), lines(change)]);
  const all = async (watch) => {
    const seen = [];
    for await (const one of await watch) seen.push(one);
    return seen;
  };
  assert.deepEqual(await all(vm.fs.watch("/")), [change]);
  const watch = await vm.fs.watch("/");
  setImmediate(watch.close);
  assert.deepEqual(await all(watch), []);
  await assert.rejects(all(vm.fs.watch("/")), sdk.VmGoneError);
  await assert.rejects(all(vm.fs.watch("/")), ConnectionError);
});

test("a signal that is cut is sent again with its key", async (t) => {
  const { vm, requests } = await serve(t, [hangUp, json({ awaited: true })]);
  assert.equal((await vm.signal("go", "yes\n")).awaited, true);
  assert.deepEqual([requests.length, keys(requests).size], [2, 1]);
  assert.deepEqual([requests[1].url, requests[1].body], ["/v1/vms/vm-1/signal", { name: "go", data: "yes\n" }]);
});

test("races, checkpoints and budgets reach their routes", async (t) => {
  const { vm, requests } = await serve(t, [json({ winner: 1 }), json({}), json({})]);
  assert.equal((await vm.user("me").race(["a", ["b", "c"]], { timeoutMs: 5 })).winner, 1);
  await vm.checkpoint("good");
  await vm.setBudget({ cost: "5.00", time: null });
  assert.deepEqual(
    requests.map(({ url, body }) => [url, body]),
    [
      ["/v1/vms/vm-1/race", { user: "me", timeoutMs: 5, commands: ["a", ["b", "c"]] }],
      ["/v1/vms/vm-1/checkpoint", { label: "good" }],
      ["/v1/vms/vm-1/budget", { cost: "5.00", time: null }],
    ],
  );
});
