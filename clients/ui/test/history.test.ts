import assert from "node:assert/strict";
import { test } from "node:test";

import { sleep } from "../src/data/fleet";
import { followHistory, rowsOf } from "../src/data/history";
import type { VmEvent } from "../src/data/model";

const newestFirst = (events: Partial<VmEvent>[]): VmEvent[] =>
  events.map((event, id) => ({ id, time: `t${id}`, kind: "", message: null, ...event })).reverse();

test("a command has one row, and only a checkpoint that exists can be forked", () => {
  const make = { commandId: "a", command: "make", mode: "exec" };
  const rows = rowsOf(
    newestFirst([
      { kind: "commandExited", commandId: "z", command: "old", mode: "session", message: "the VM was killed" },
      { kind: "commandStarted", ...make },
      { kind: "checkpointed", snapshotId: "snap-1", snapshotExists: false },
      { kind: "checkpointed", snapshotId: "snap-2", snapshotExists: true },
      { kind: "commandExited", ...make, exitCode: 2 },
      { kind: "rolledBack", snapshotId: "snap-2", snapshotExists: true, message: "snap-2" },
      { kind: "commandStarted", ...make },
    ]),
  );
  assert.deepEqual(
    rows.map(({ time, what, result, text, forkable }) => [time, what, result, text, forkable]),
    [
      ["t6", "exec", "started", "make", undefined],
      ["t5", "rolled back", "", "snap-2", undefined],
      ["t3", "checkpointed", "", "snap-2", "snap-2"],
      ["t2", "checkpointed", "", "snap-1 (gone)", undefined],
      ["t1", "exec", "exit 2", "make", undefined],
      ["t0", "session", "lost", "old  (the VM was killed)", undefined],
    ],
  );
});

test("a flood of events is one more read", async () => {
  const stop = new AbortController();
  let [reads, announce] = [0, (): void => undefined];
  const api = {
    get: <T>(): Promise<T> => Promise.resolve({ events: [], hasMore: ++reads < 0 } as T),
    follow: (_: AbortSignal, report: () => void): Promise<void> => new Promise(() => (announce = report)),
  };
  const following = followHistory(api, "vm-1", "limit=1", stop.signal, () => undefined);
  for (let count = 0; count < 10_000; count++) announce();
  while (reads < 2) await sleep(50);
  await sleep(600);
  stop.abort();
  await following;
  assert.equal(reads, 2);
});
