import type { JSX } from "preact";

import { size } from "../data/format";
import { isVm, stateOf, type Usage, wasRolledBack } from "../data/model";
import { MAX_INDENT, type Row } from "../data/rows";

export const ROW_PIXELS = 34;

interface Props {
  row: Row;
  usage: Usage | undefined;
  isSelected: boolean;
  onSelect: () => void;
  onToggle: () => void;
}

export function TreeRow({ row, usage, isSelected, onSelect, onToggle }: Props): JSX.Element {
  const { member, depth, lines, expanded } = row;
  const item = member.deleted ? undefined : member.item;
  const state = item ? stateOf(item) : "deleted";
  const resident = state === "running" ? usage?.residentBytes : undefined;
  const toggle = (event: Event): void => {
    event.stopPropagation();
    onToggle();
  };
  return (
    <div
      id={member.id}
      class={member.deleted ? "row gone" : "row"}
      style={{ height: `${ROW_PIXELS}px` }}
      role="treeitem"
      aria-level={depth + 1}
      aria-posinset={row.position}
      aria-setsize={row.siblings}
      aria-expanded={expanded}
      aria-selected={isSelected}
      onClick={onSelect}
    >
      <span class="name">
        {lines.map((goesOn, step) => (
          <i key={step} class={`step${goesOn ? " goes-on" : ""}${step + 1 === lines.length ? " elbow" : ""}`} />
        ))}
        <i class={expanded ? "step stem" : "step"}>
          <i class={`mark ${state}`} />
        </i>
        <span class={member.item?.name ? "title" : "title id"}>{member.item?.name ?? member.id}</span>
        {depth > MAX_INDENT && <span class="note">generation {depth + 1}</span>}
        {item && isVm(item) && wasRolledBack(item) && <span class="note">rolled back</span>}
        {expanded !== undefined && (
          <span class="toggle" aria-hidden="true" title={expanded ? "Collapse" : "Expand"} onClick={toggle}>
            {expanded ? "−" : `+${member.children.length}`}
          </span>
        )}
      </span>
      <span class={`state ${state}`}>{state}</span>
      <Figure part={resident} whole={item?.memoryBytes} />
      <Figure part={item && usage?.uniqueBytes} whole={item && usage?.storedBytes} />
    </div>
  );
}

function Figure({ part, whole }: { part: number | null | undefined; whole: number | undefined }): JSX.Element {
  const hasPart = typeof part === "number";
  return (
    <span class="figure">
      {hasPart && size(part)}
      {whole !== undefined && <small>{(hasPart ? " / " : "") + size(whole)}</small>}
    </span>
  );
}
