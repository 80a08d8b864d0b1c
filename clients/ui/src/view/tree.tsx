// The family tree. Only the rows in view exist, so that it costs the same with any number of VMs.

import type { JSX } from "preact";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";

import { type Family, type Member, withAncestors } from "../data/family";
import type { Usage } from "../data/model";
import { listRows } from "../data/rows";
import { ROW_PIXELS, TreeRow } from "./tree-row";

const SPARE_ROWS = 4;

interface Props {
  family: Family;
  isLoaded: boolean;
  usage: ReadonlyMap<string, Usage>;
  selected: Member | undefined;
  onSelect: (id: string) => void;
  /** Told the ids of the VMs and snapshots that are in view. */
  onView: (ids: string[]) => void;
  onCreate: () => void;
}

export function Tree({ family, isLoaded, usage, selected, onSelect, onView, onCreate }: Props): JSX.Element {
  const box = useRef<HTMLDivElement>(null);
  const [filter, setFilter] = useState("");
  const [collapsed, setCollapsed] = useState<ReadonlySet<string>>(new Set());
  const [view, setView] = useState({ top: 0, height: 0 });
  const rows = useMemo(() => listRows(family, collapsed, filter), [family, collapsed, filter]);
  const index = useMemo(() => rows.findIndex((row) => row.member === selected), [rows, selected]);

  const measure = (): void => setView({ top: box.current?.scrollTop ?? 0, height: box.current?.clientHeight ?? 0 });
  useLayoutEffect(() => {
    const watcher = new ResizeObserver(measure);
    if (box.current) watcher.observe(box.current);
    return () => watcher.disconnect();
  }, []);
  const first = Math.max(0, Math.floor(view.top / ROW_PIXELS) - SPARE_ROWS);
  const drawn = rows.slice(first, Math.ceil((view.top + view.height) / ROW_PIXELS) + SPARE_ROWS);
  const living = drawn.filter((row) => !row.member.deleted).map((row) => row.member.id);
  useEffect(() => onView(living), [living.join()]);

  // A new selection is brought into view.
  useLayoutEffect(() => {
    const above = [...withAncestors(selected?.parent ? [selected.parent] : [])];
    if (above.some(({ id }) => collapsed.has(id))) fold(above, false);
  }, [selected?.id]);
  useLayoutEffect(() => {
    if (!box.current || index < 0) return;
    const { scrollTop, clientHeight } = box.current;
    box.current.scrollTop = Math.min(index * ROW_PIXELS, Math.max(scrollTop, (index + 1) * ROW_PIXELS - clientHeight));
  }, [selected?.id, index < 0]);

  const fold = (members: Member[], closed: boolean): void => {
    const next = new Set(collapsed);
    for (const { id } of members) next[closed ? "add" : "delete"](id);
    setCollapsed(next);
  };
  const go = (to: number): void => {
    const row = rows[Math.max(0, Math.min(to, rows.length - 1))];
    if (row) onSelect(row.member.id);
  };
  const onKeyDown = (event: KeyboardEvent): void => {
    const [row, page] = [rows[index], Math.floor(view.height / ROW_PIXELS)];
    const keys: Partial<Record<string, () => void>> = {
      ArrowDown: () => go(index + 1),
      ArrowUp: () => go(index - 1),
      PageDown: () => go(index + page),
      PageUp: () => go(index - page),
      Home: () => go(0),
      End: () => go(rows.length),
      ArrowRight: () => {
        if (row?.expanded) go(index + 1);
        else if (row) fold([row.member], false);
      },
      ArrowLeft: () => {
        if (row?.expanded && !filter.trim()) fold([row.member], true);
        else if (row?.member.parent) onSelect(row.member.parent.id);
      },
    };
    const action = keys[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };

  return (
    <section class="family card" aria-label="Family tree">
      <div class="toolbar">
        <input
          type="search"
          aria-label="Filter"
          placeholder="Filter by name, id, state or label"
          value={filter}
          onInput={(event) => setFilter(event.currentTarget.value)}
        />
        <button class="primary" onClick={onCreate}>
          New VM
        </button>
      </div>
      <div class="row columns" aria-hidden="true">
        <span class="name">Name</span>
        <span class="state">State</span>
        <span class="figure" title="The host's memory that it uses, of the guest's size">
          Memory
        </span>
        <span class="figure" title="What it alone stores, of all that it rests on">
          Storage
        </span>
      </div>
      {rows.length === 0 && (
        <p class="vacant">{filter ? "Nothing matches." : isLoaded ? "There are no VMs yet." : "Loading…"}</p>
      )}
      <div
        ref={box}
        class="rows"
        role="tree"
        tabIndex={0}
        aria-label="VMs and snapshots"
        aria-activedescendant={drawn.some((row) => row.member === selected) ? selected?.id : undefined}
        onScroll={measure}
        onKeyDown={onKeyDown}
      >
        <div role="none" style={{ height: `${rows.length * ROW_PIXELS}px`, paddingTop: `${first * ROW_PIXELS}px` }}>
          {drawn.map((row) => (
            <TreeRow
              key={row.member.id}
              row={row}
              usage={usage.get(row.member.id)}
              isSelected={row.member === selected}
              onSelect={() => onSelect(row.member.id)}
              onToggle={() => fold([row.member], !!row.expanded)}
            />
          ))}
        </div>
      </div>
    </section>
  );
}
