import assert from "node:assert/strict";
import { test } from "node:test";

import { buildFamily, type Family } from "../src/data/family";
import { size } from "../src/data/format";
import type { Item } from "../src/data/model";
import { listRows, MAX_INDENT } from "../src/data/rows";
import { byId, outline, rolledBackTo, snapshot, vm } from "./items";

const family = (living: Item[], departed: Item[] = []): Family => buildFamily(byId(living), byId(departed));

const clan = family(
  [
    vm("a"),
    snapshot("s", "a"),
    vm("fork", { parentId: "a", state: "suspended" }),
    vm("made", { snapshotId: "s", name: "worker", labels: { team: "Search" } }),
    vm("b"),
  ].reverse(),
);

test("forks and snapshots are under their VM, and VMs under their snapshot, oldest first", () => {
  assert.deepEqual(outline(clan), ["a", ".s", "..made", ".fork", "b"]);
});

test("a line runs past a row only to a later sibling", () => {
  const lines = listRows(clan, new Set(), "").map((row) => row.lines);
  assert.deepEqual(lines, [[], [true], [true, false], [false], []]);
});

test("collapsing hides descendants, but not from a filter", () => {
  assert.deepEqual(outline(clan, ["s"]), ["a", ".s", ".fork", "b"]);
  assert.deepEqual(outline(clan, ["a", "s"], "team=search WORK"), ["a", ".s", "..made"]);
  assert.deepEqual(outline(clan, [], "suspended"), ["a", ".fork"]);
  assert.deepEqual(outline(clan, [], "suspended worker"), []);
});

test("the children of an unknown parent stay together", () => {
  const items = [vm("first"), vm("a", { parentId: "x" }), vm("last"), snapshot("s", "x")];
  assert.deepEqual(outline(family(items)), ["first", "(x)", ".a", ".s", "last"]);
});

test("a deleted ancestor keeps its place for as long as it has descendants", () => {
  const [root, middle, leaf] = [vm("root"), vm("middle", { parentId: "root" }), vm("leaf", { parentId: "middle" })];
  assert.deepEqual(outline(family([root, leaf], [middle])), ["root", ".(middle)", "..leaf"]);
  assert.deepEqual(outline(family([root], [middle, leaf])), ["root"]);
});

test("a VM that went back to a snapshot of its own, or of its fork, stays above it", () => {
  assert.deepEqual(outline(family([vm("a", rolledBackTo("s")), snapshot("s", "a")])), ["a", ".s"]);
  const items = [vm("a", rolledBackTo("s")), vm("fork", { parentId: "a" }), snapshot("s", "fork")];
  assert.deepEqual(outline(family(items)), ["a", ".fork", "..s"]);
  assert.deepEqual(outline(family([vm("a", rolledBackTo("unknown"))])), ["a"]);
  assert.deepEqual(outline(family([vm("a", rolledBackTo("s"))], [snapshot("s", "a")])), ["a"]);
});

test("a VM that went back to another's snapshot is under it, unless it is a fork", () => {
  const fork = vm("fork", { parentId: "a", ...rolledBackTo("s") });
  const items = [vm("a"), snapshot("s", "a"), vm("b", rolledBackTo("s")), fork];
  assert.deepEqual(outline(family(items)), ["a", ".fork", ".s", "..b"]);
});

test("two VMs that went back to each other's snapshots are each shown once", () => {
  const items = [
    vm("a", rolledBackTo("of-b")),
    vm("b", rolledBackTo("of-a")),
    snapshot("of-a", "a"),
    snapshot("of-b", "b"),
  ];
  assert.deepEqual(outline(family(items)), ["b", ".of-b", "..a", "...of-a"]);
});

test("a line of 20,000 forks overflows neither the stack nor the indent", () => {
  const line = Array.from({ length: 20_000 }, (_, n) => vm(`vm-${n}`, { parentId: n ? `vm-${n - 1}` : null }));
  const rows = listRows(family(line), new Set(), "vm-19999");
  assert.deepEqual([rows.length, rows.at(-1)?.depth, rows.at(-1)?.lines.length], [20_000, 19_999, MAX_INDENT]);
});

test("a size is short, and never 1024 of a unit", () => {
  assert.deepEqual([0, 1536, 128 << 20, (1 << 30) - 1, 2 ** 51].map(size), [
    "0 B",
    "1.5 KiB",
    "128 MiB",
    "1 GiB",
    "2048 TiB",
  ]);
});
