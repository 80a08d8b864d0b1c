// Who descends from whom. Nothing here recurses, because a line of forks can be thousands long.

import { type Item, isVm, wasRolledBack } from "./model";

export interface Member {
  id: string;
  /** Absent for an ancestor that was deleted before the page saw it. */
  item: Item | undefined;
  deleted: boolean;
  parent: Member | undefined;
  /** Oldest first. */
  children: Member[];
}

export interface Family {
  roots: Member[];
  members: Map<string, Member>;
}

/** `departed` holds what is remembered of deleted items, so that their descendants stay in place. */
export function buildFamily(living: ReadonlyMap<string, Item>, departed: ReadonlyMap<string, Item>): Family {
  const members = new Map<string, Member>();
  const member = (id: string): Member => {
    const item = living.get(id) ?? departed.get(id);
    const found = members.get(id) ?? { id, item, deleted: !living.has(id), parent: undefined, children: [] };
    members.set(id, found);
    return found;
  };
  const trees = new Trees();
  const link = (child: Member, parentId: string): void => {
    if (trees.join(child.id, parentId)) child.parent = member(parentId);
  };

  const rollbacks: [Member, string][] = [];
  for (const id of living.keys()) member(id);
  // This also visits the ancestors that it adds.
  for (const child of members.values()) {
    const origin = child.item && originOf(child.item);
    if (!origin) continue;
    if (!origin.isRollback) link(child, origin.id);
    // An unknown snapshot may have been the VM's own.
    else if (living.has(origin.id) || departed.has(origin.id)) rollbacks.push([child, member(origin.id).id]);
  }
  // These come last, so that they give way where a VM went back to one of its own descendants.
  for (const [child, snapshotId] of rollbacks) link(child, snapshotId);

  const needed = withAncestors([...members.values()].filter((found) => !found.deleted));
  const roots: Member[] = [];
  for (const found of oldestFirst(needed)) (found.parent?.children ?? roots).push(found);
  return { roots, members: new Map([...needed].map((found) => [found.id, found])) };
}

export function withAncestors(members: Iterable<Member>): Set<Member> {
  const all = new Set(members);
  for (const { parent } of all) if (parent) all.add(parent);
  return all;
}

function originOf(item: Item): { id: string; isRollback: boolean } | undefined {
  // A cached layer's source only built it.
  if (!isVm(item)) return item.isLayer ? undefined : { id: item.sourceVmId, isRollback: false };
  if (item.parentId) return { id: item.parentId, isRollback: false };
  return item.snapshotId ? { id: item.snapshotId, isRollback: wasRolledBack(item) } : undefined;
}

/** An unknown ancestor takes the place of its oldest child. */
function oldestFirst(members: Set<Member>): Member[] {
  const births = new Map<Member, number>();
  for (const member of members) {
    const birth = member.item && Date.parse(member.item.createdAt);
    if (birth === undefined) continue;
    births.set(member, birth);
    const { parent } = member;
    if (parent && !parent.item) births.set(parent, Math.min(birth, births.get(parent) ?? birth));
  }
  return [...births].sort(([, a], [, b]) => a - b).map(([member]) => member);
}

/** Which ids are in one tree, as a disjoint-set forest. */
class Trees {
  private readonly leaders = new Map<string, string>();

  /** False if the two are in one tree already, where another link would close a cycle. */
  join(a: string, b: string): boolean {
    const [first, second] = [this.leader(a), this.leader(b)];
    if (first !== second) this.leaders.set(first, second);
    return first !== second;
  }

  private leader(id: string): string {
    const path = [];
    let leader = id;
    for (let next = this.leaders.get(leader); next; next = this.leaders.get(leader)) {
      path.push(leader);
      leader = next;
    }
    for (const step of path) this.leaders.set(step, leader);
    return leader;
  }
}
