import type { Family } from "../src/data/family";
import type { Item, Snapshot, Vm } from "../src/data/model";
import { listRows } from "../src/data/rows";

let seconds = 0;

/** Each is a second younger than the one before. */
function stored(id: string): Omit<Snapshot, "sourceVmId" | "hasMemory" | "isLayer"> {
  const createdAt = new Date(1000 * seconds++).toISOString();
  const persistence = { type: "sticky" } as const;
  return {
    id,
    name: null,
    cpus: 1,
    memoryBytes: 1,
    diskBytes: 1,
    image: "default",
    labels: {},
    persistence,
    createdAt,
  };
}

export function vm(id: string, more: Partial<Vm> = {}): Vm {
  const origin = { parentId: null, snapshotId: null, vmInstanceId: id };
  return { ...stored(id), state: "running", ...origin, ports: [], lastExit: null, ...more };
}

export function snapshot(id: string, sourceVmId: string, more: Partial<Snapshot> = {}): Snapshot {
  return { ...stored(id), sourceVmId, hasMemory: true, isLayer: false, ...more };
}

export const rolledBackTo = (snapshotId: string): Partial<Vm> => ({ snapshotId, vmInstanceId: "another" });

export const byId = (items: Item[]): Map<string, Item> => new Map(items.map((item) => [item.id, item]));

/** One line for each row, with a dot for each generation, and what is deleted in brackets. */
export function outline(family: Family, collapsed: string[] = [], filter = ""): string[] {
  const rows = listRows(family, new Set(collapsed), filter);
  return rows.map(({ member, depth }) => ".".repeat(depth) + (member.deleted ? `(${member.id})` : member.id));
}
