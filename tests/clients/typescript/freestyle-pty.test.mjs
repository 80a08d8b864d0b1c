// The terminals of freestyle 0.1.63, which need a global WebSocket.
import assert from "node:assert/strict";
import { test } from "node:test";
import { freestyle } from "freestyle-0.1.63";
import { ramet } from "ramet";
import { SMALL, Screen, create, until } from "./support.mjs";

test("a terminal is opened, resized, left, joined, interrupted and closed", async (t) => {
  const { vmId } = await create(t, ramet, SMALL);
  const { pty } = freestyle.vms.ref({ vmId }).user({ username: "nobody" });
  const [first, second] = [new Screen(), new Screen()];
  const exec = "echo I am $(id -un); read line; stty size; sleep 1000";
  const opened = await pty.open({ exec, onData: first.onData, reconnect: false });
  await first.shows("I am nobody");
  opened.resize({ cols: 91, rows: 33 });
  opened.write("\n");
  await first.shows("33 91");
  opened.detach();

  const { sessionId } = opened;
  assert.deepEqual(
    (await pty.list()).sessions.map((one) => [one.sessionId, one.running]),
    [[sessionId, true]],
  );
  let exitCode;
  const joined = await pty.attach({ sessionId, onData: second.onData, onExit: (code) => (exitCode = code) });
  await second.shows("33 91");
  joined.signal("SIGINT");
  await until(() => exitCode !== undefined);
  assert.equal(exitCode, 130);

  (await pty.open({ sessionId: "named" })).detach();
  assert.equal((await pty.close({ sessionId: "named" })).sessionId, "named");
  assert.ok((await pty.list()).sessions.every(({ running }) => !running));
});
