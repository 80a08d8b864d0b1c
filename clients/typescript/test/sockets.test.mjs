import assert from "node:assert/strict";
import { test } from "node:test";
import { UnauthorizedError, VmGoneError, WrongStateError } from "ramet";
import { serve } from "./server.mjs";

const started = (droppedBytes) => ({ type: "started", droppedBytes });
const joined = (droppedBytes) => ({ type: "sessionInfo", sessionId: "a b", droppedBytes });
const exited = { type: "exited", exitCode: 3, timedOut: false };
const gone = (how) => ({ type: "error", code: "VM_GONE", message: `vm-1 was ${how}` });

/** Sends events as text, and strings of Latin-1 as bytes, and then closes. */
const say =
  (...messages) =>
  (socket) => {
    for (const one of messages) socket.send(typeof one === "string" ? Buffer.from(one, "latin1") : JSON.stringify(one));
    socket.close();
  };

async function drain(pieces, seen = []) {
  for await (const { stream, text, missedBytes } of pieces) seen.push([stream, text, missedBytes]);
  return seen;
}

test("following goes on after a cut with nothing twice, and tells what was lost", async (t) => {
  const { vm } = await serve(t, [
    say(started(0), "\x01ab\xc3"),
    say(started(1), "\x01b", "\x01\xc3\xa9", "\x02c"),
    say(started(9), "\x01z", exited),
  ]);
  assert.deepEqual(await drain(vm.commands.ref("c").follow()), [
    ["stdout", "ab", 0],
    ["stdout", "é", 0],
    ["stderr", "c", 0],
    ["stdout", "z", 4],
  ]);
});

test("a suspend ends following, and the next follow starts where that one ended", async (t) => {
  const { vm } = await serve(t, [say(started(0), "\x01a", gone("suspended")), say(started(0), "\x01abc", exited)]);
  const [command, seen] = [vm.commands.ref("c"), []];
  await assert.rejects(drain(command.follow(), seen), VmGoneError);
  assert.deepEqual(await drain(command.follow(), seen), [
    ["stdout", "a", 0],
    ["stdout", "bc", 0],
  ]);
  assert.deepEqual(await drain(vm.commands.ref("c").follow({ from: 2 })), [["stdout", "c", 0]]);
});

test("wake goes on through a suspend, but not through a rollback", async (t) => {
  const { vm, requests } = await serve(t, [say(started(0), gone("suspended")), say(started(0), gone("rolled back"))]);
  await assert.rejects(drain(vm.commands.ref("c").follow({ wake: true })), /rolled back/);
  assert.equal(requests.length, 2);
});

test("a socket that is always cut is given up", async (t) => {
  const { vm, requests } = await serve(t, [say(started(0))]);
  await assert.rejects(vm.commands.ref("c").wait(), { name: "ConnectionError" });
  assert.equal(requests.length, 5);
});

test("an abort ends following", async (t) => {
  const stop = new AbortController();
  const { vm } = await serve(t, [() => stop.abort(new Error("enough"))]);
  await assert.rejects(vm.commands.ref("c").wait({ signal: stop.signal }), /enough/);
});

test("a slow reader gets every byte of a large output", async (t) => {
  const piece = "\x01".repeat(1 + (1 << 20));
  const { vm, requests } = await serve(t, [say(started(0), ...Array(80).fill(piece), exited)]);
  let total = 0;
  for await (const { data } of vm.commands.ref("c").follow()) {
    if (total === 0) await new Promise((wake) => setTimeout(wake, 500));
    total += data.length;
  }
  assert.deepEqual([total, requests.length], [80 << 20, 1]);
});

test("a terminal is joined again after a cut, with its size and the input that waited", async (t) => {
  const echo = (socket) => {
    socket.send(JSON.stringify(joined(1)));
    socket.once("message", (typed) => say(`bc${typed}`, exited)(socket));
  };
  const { vm, requests } = await serve(t, [say(joined(0), "ab"), echo]);
  const events = [];
  const session = await vm.user("ada").pty.open({
    exec: "a&b",
    cols: 90,
    onData: (data) => events.push(Buffer.from(data).toString()),
    onReconnecting: () => session.write("typed"),
    onReconnect: () => events.push("again"),
    onExit: (code) => events.push(code),
  });
  assert.equal(await session.closed, 3);
  assert.deepEqual(events, ["ab", "again", "ctyped", 3]);
  assert.deepEqual(
    requests.map(({ url }) => url),
    ["/v1/vms/vm-1/pty?cols=90&user=ada&exec=a%26b", "/v1/vms/vm-1/pty/sessions/a%20b?cols=90&user=ada"],
  );
  assert.throws(() => session.write("late"), WrongStateError);
});

test("a new shell under a terminal's name is read from its start, and a derived handle keeps its user", async (t) => {
  const [first, second] = ["1", "2"].map((commandId) => ({ ...joined(0), commandId }));
  const { vm, requests } = await serve(t, [say(first, "old"), say(second, "new", exited)]);
  const seen = [];
  const other = vm.user("ada").ref({ vmId: "vm-2" });
  await (await other.pty.open({ onData: (data) => seen.push(Buffer.from(data).toString()) })).closed;
  assert.deepEqual([seen, requests[0].url], [["old", "new"], "/v1/vms/vm-2/pty?user=ada"]);
});

test("a terminal whose token is revoked closes with that error", async (t) => {
  const { vm, requests } = await serve(t, [say(joined(0), { type: "error", code: "UNAUTHORIZED", message: "no" })]);
  const errors = [];
  const session = await vm.pty.attach({ sessionId: "a", onError: (error) => errors.push(error.code) });
  await assert.rejects(session.closed, UnauthorizedError);
  assert.deepEqual([errors, requests.length], [["UNAUTHORIZED"], 1]);
});

test("detaching is no error, and an unknown option is one", async (t) => {
  const { vm } = await serve(t, [(socket) => socket.send(JSON.stringify(joined(0)))]);
  const session = await vm.pty.open({ onError: assert.fail });
  session.detach();
  assert.equal(await session.closed, undefined);
  await assert.rejects(vm.pty.open({ colums: 1 }), /no option "colums"/);
});
