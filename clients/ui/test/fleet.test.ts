import assert from "node:assert/strict";
import { test, type TestContext } from "node:test";

import { ApiError } from "../src/data/api";
import { Fleet } from "../src/data/fleet";
import { type Item, isVm } from "../src/data/model";
import { byId, outline, snapshot, vm } from "./items";

/** Stands for the daemon's lists and events. */
class Source {
  readonly items: Map<string, Item>;
  readonly asked: string[] = [];
  announce: (subject?: string, kind?: string) => void = () => undefined;
  hangUp: () => void = () => undefined;

  constructor(items: Item[]) {
    this.items = byId(items);
  }

  async get<T>(route: string): Promise<T> {
    this.asked.push(route);
    const { pathname, searchParams: query } = new URL(route, "http://localhost");
    if (!query.has("limit")) {
      const item = this.items.get(pathname.split("/").pop() ?? "");
      if (!item) throw new ApiError(404, "there is none");
      return item as T;
    }
    const kind = pathname.endsWith("snapshots") ? "snapshots" : "vms";
    const all = [...this.items.values()].filter((item) =>
      isVm(item) ? kind === "vms" : kind === "snapshots" && item.isLayer === query.has("layers"),
    );
    const start = Number(query.get("cursor"));
    const end = start + Number(query.get("limit"));
    return { [kind]: all.slice(start, end), nextCursor: end < all.length ? `${end}` : null } as T;
  }

  follow(_: AbortSignal, report: (subject?: string) => void): Promise<void> {
    this.announce = report;
    report();
    return new Promise((resolve) => (this.hangUp = resolve));
  }

  put(item: Item): void {
    this.items.set(item.id, item);
    this.announce(item.id);
  }
}

/** Returns once the lists are read. `changed` waits for the fleet's next change. */
async function follow(t: TestContext, source: Source): Promise<{ fleet: Fleet; changed: () => Promise<void> }> {
  let notify = (): void => undefined;
  const [fleet, stop] = [new Fleet(source, () => notify()), new AbortController()];
  const changed = (): Promise<void> => new Promise((resolve) => (notify = resolve));
  t.after(() => stop.abort());
  void fleet.follow(stop.signal);
  await changed();
  source.asked.length = 0;
  return { fleet, changed };
}

test("every page is read, and an event then costs one request", async (t) => {
  const source = new Source(Array.from({ length: 2500 }, (_, n) => vm(`vm-${n}`)));
  const { fleet, changed } = await follow(t, source);
  source.put(vm("vm-new"));
  await changed();
  assert.deepEqual([fleet.family.roots.length, source.asked], [2501, ["/v1/vms/vm-new"]]);
});

test("a burst of events is answered by the lists", async (t) => {
  const source = new Source([]);
  const { fleet, changed } = await follow(t, source);
  for (let n = 0; n < 256; n++) source.put(vm(`vm-${n}`));
  await changed();
  assert.deepEqual([fleet.family.roots.length, source.asked.length], [256, 3]);
});

test("what was deleted while the stream was down is gone once it is up, but for its name", async (t) => {
  const source = new Source([vm("vm-a", { name: "elder" }), vm("vm-b", { parentId: "vm-a" }), vm("vm-c")]);
  const { fleet, changed } = await follow(t, source);
  source.hangUp();
  await changed();
  assert.equal(fleet.link.state, "lost");
  for (const id of ["vm-a", "vm-c"]) source.items.delete(id);
  await changed();
  assert.deepEqual([fleet.link.state, outline(fleet.family)], ["live", ["(vm-a)", ".vm-b"]]);
  assert.equal(fleet.family.roots[0]?.item?.name, "elder");
});

test("a cached layer is shown only while a VM comes from it", async (t) => {
  const layer = (id: string): Item => snapshot(id, "vm-builder", { isLayer: true });
  const source = new Source([layer("snap-unused")]);
  const { fleet, changed } = await follow(t, source);
  source.items.set("snap-base", layer("snap-base"));
  source.put(vm("vm-a", { snapshotId: "snap-base" }));
  await changed();
  assert.deepEqual(outline(fleet.family), ["snap-base", ".vm-a"]);
  source.items.delete("vm-a");
  source.announce("vm-a");
  await changed();
  assert.deepEqual(outline(fleet.family), []);
});

test("progress is read only of the VM that is looked at", async (t) => {
  const source = new Source([vm("vm-a"), vm("vm-b")]);
  const { fleet, changed } = await follow(t, source);
  fleet.watch("vm-a");
  source.asked.length = 0;
  for (let count = 0; count < 1000; count++) for (const id of ["vm-a", "vm-b"]) source.announce(id, "progress");
  await changed();
  assert.deepEqual(source.asked, ["/v1/vms/vm-a"]);
  fleet.watch("vm-b");
  await changed();
  assert.deepEqual(source.asked, ["/v1/vms/vm-a", "/v1/vms/vm-b"]);
});
