import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";

import type { Api } from "../data/api";
import { capitalized, duration, moment } from "../data/format";
import { type Row, rowsOf } from "../data/history";
import type { Vm } from "../data/model";
import { forkFrom, type Verb } from "../data/verbs";
import { useHistory } from "./live";

const PAGE_EVENTS = 200;
const FILTERS = {
  Everything: "",
  Commands: "&kind=commandStarted,commandExited",
  "Checkpoints and snapshots": "&kind=checkpointed,checkpointFailed,snapshotted",
};

interface Props {
  api: Api;
  vm: Vm;
  onVerb: (verb: Verb) => void;
}

export function HistoryPane({ api, vm, onVerb }: Props): JSX.Element {
  const [filter, setFilter] = useState("");
  // Where each page that was turned to begins. With none, the newest events are shown.
  const [marks, setMarks] = useState<number[]>([]);
  const before = marks.length > 0 ? `&before=${marks.at(-1)}` : "";
  const read = useHistory(api, vm.id, `limit=${PAGE_EVENTS}${filter}${before}`);
  const page = typeof read === "object" ? read : undefined;
  const rows = useMemo(() => rowsOf(page?.events ?? []), [page]);
  const older = page?.hasMore && page.events.at(-1)?.id;
  return (
    <section class="history card" aria-label="History">
      <div class="toolbar">
        <select
          aria-label="Show"
          onChange={(event) => {
            setFilter(event.currentTarget.value);
            setMarks([]);
          }}
        >
          {Object.entries(FILTERS).map(([label, query]) => (
            <option key={label} value={query}>
              {label}
            </option>
          ))}
        </select>
        <p>{typeof read === "string" ? capitalized(read) : page && rows.length === 0 && "Nothing is recorded."}</p>
        <button aria-disabled={marks.length === 0} onClick={() => setMarks(marks.slice(0, -1))}>
          Newer
        </button>
        <button aria-disabled={!older} onClick={() => older && older !== marks.at(-1) && setMarks([...marks, older])}>
          Older
        </button>
      </div>
      <ol tabIndex={0}>
        {rows.map((row) => (
          <Entry key={row.id} row={row} onFork={(from) => onVerb(forkFrom(vm, from))} />
        ))}
      </ol>
    </section>
  );
}

function Entry({ row, onFork }: { row: Row; onFork: (from: string) => void }): JSX.Element {
  const { time, actor, what, result, isBad, durationMs, text, forkable } = row;
  return (
    <li>
      <div>
        <span class={isBad ? "what error" : "what"}>{result ? `${what}: ${result}` : what}</span>
        <span>{durationMs !== undefined && duration(durationMs)}</span>
        <span class="who">{actor}</span>
        <time dateTime={time}>{moment(time)}</time>
      </div>
      {text && <bdi>{text}</bdi>}
      {forkable && (
        <button aria-label={`Fork from ${forkable}`} onClick={() => onFork(forkable)}>
          Fork
        </button>
      )}
    </li>
  );
}
