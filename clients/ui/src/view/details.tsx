import type { JSX } from "preact";
import { useMemo } from "preact/hooks";

import type { Api } from "../data/api";
import type { Family, Member } from "../data/family";
import { type Item, isNear, isVm, type Snapshot, stateOf, type Usage } from "../data/model";
import { type Verb, verbsOf } from "../data/verbs";
import { Facts } from "./facts";
import { HistoryPane } from "./history";
import { TerminalPane } from "./terminal";

const MAX_CHOICES = 1000;
const PANES = ["Terminal", "History"] as const;

export type Pane = (typeof PANES)[number];

interface Props {
  api: Api;
  family: Family;
  member: Member;
  usage: Usage | undefined;
  /** The labels of the verbs that are under way. */
  busy: string[];
  pane: Pane;
  onPane: (pane: Pane) => void;
  onVerb: (verb: Verb) => void;
  onSelect: (id: string) => void;
}

export function Details({ api, family, member, usage, busy, pane, onPane, onVerb, onSelect }: Props): JSX.Element {
  const item = member.deleted ? undefined : member.item;
  const state = item ? stateOf(item) : "deleted";
  const verbs = useMemo(() => (item ? verbsOf(item, snapshotsFor(item, family)) : []), [item, family]);
  return (
    <section class="details" aria-label="Details">
      <div class="card">
        <div class="heading">
          <h2>{member.item?.name ?? member.id}</h2>
          <span class={`state pill ${state}`}>{state}</span>
          {member.item?.name && <span class="id">{member.id}</span>}
        </div>
        <div class="buttons">
          {/* A button that is `disabled` would lose the keyboard's focus. */}
          {verbs.map((verb) => (
            <button
              key={verb.label}
              class={verb.destroys ? "danger" : ""}
              aria-disabled={verb.disabled}
              aria-busy={busy.includes(verb.label)}
              onClick={() => !verb.disabled && !busy.includes(verb.label) && onVerb(verb)}
            >
              {verb.label}
            </button>
          ))}
        </div>
        {item ? (
          <Facts item={item} family={family} usage={usage} onSelect={onSelect} />
        ) : (
          <p>It no longer exists, and is shown as the ancestor of those that do.</p>
        )}
      </div>
      {item && isVm(item) && (
        <>
          <nav aria-label="Pane">
            {PANES.map((name) => (
              <button key={name} class="quiet" aria-pressed={name === pane} onClick={() => onPane(name)}>
                {name}
              </button>
            ))}
          </nav>
          {/* A terminal stays open behind the history. */}
          <TerminalPane api={api} vm={item} isHidden={pane !== "Terminal"} />
          {pane === "History" && <HistoryPane api={api} vm={item} onVerb={onVerb} />}
        </>
      )}
    </section>
  );
}

/** Those of the VM and its base first, and the newest first. */
function snapshotsFor(item: Item, family: Family): Snapshot[] {
  if (!isVm(item)) return [];
  const living = [...family.members.values()].map((member) => (member.deleted ? undefined : member.item));
  const snapshots = living.filter((other): other is Snapshot => !!other && !isVm(other)).reverse();
  return snapshots.sort((a, b) => Number(isNear(b, item)) - Number(isNear(a, item))).slice(0, MAX_CHOICES);
}
