// A family as the lines of a list.

import { type Family, type Member, withAncestors } from "./family";
import { stateOf } from "./model";

/** Deeper generations are indented no further. */
export const MAX_INDENT = 8;

export interface Row {
  member: Member;
  depth: number;
  /** For each step of its indent, whether that generation goes on below this row. */
  lines: boolean[];
  /** Among its siblings, from 1. */
  position: number;
  siblings: number;
  /** Absent if it has no children to show. */
  expanded: boolean | undefined;
}

/** A filter shows what has all of its words, with its ancestors, even where those are collapsed. */
export function listRows(family: Family, collapsed: ReadonlySet<string>, filter: string): Row[] {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const kept = words.length > 0 && withAncestors([...family.members.values()].filter((one) => has(one, words)));
  const shown = (members: Member[]): Member[] => (kept ? members.filter((one) => kept.has(one)) : members);

  const [rows, pending]: [Row[], Row[]] = [[], []];
  const queue = (members: Member[], parent?: Row): void => {
    const generation = members.map((member, index): Row => {
      const lines = parent ? [...parent.lines.slice(0, MAX_INDENT - 1), index + 1 < members.length] : [];
      const expanded = shown(member.children).length > 0 ? !!kept || !collapsed.has(member.id) : undefined;
      const depth = parent ? parent.depth + 1 : 0;
      return { member, depth, lines, position: index + 1, siblings: members.length, expanded };
    });
    for (const row of generation.reverse()) pending.push(row);
  };
  queue(shown(family.roots));
  for (let row = pending.pop(); row; row = pending.pop()) {
    rows.push(row);
    if (row.expanded) queue(shown(row.member.children), row);
  }
  return rows;
}

function has({ id, item, deleted }: Member, words: string[]): boolean {
  const labels = Object.entries(item?.labels ?? {}).map(([name, value]) => `${name}=${value}`);
  const state = item && !deleted ? stateOf(item) : "deleted";
  const text = [id, item?.name, item?.image, state, ...labels].join("\n").toLowerCase();
  return words.every((word) => text.includes(word));
}
