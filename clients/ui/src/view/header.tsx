import type { JSX } from "preact";
import { useMemo } from "preact/hooks";

import type { Family } from "../data/family";
import { size } from "../data/format";
import { stateOf, type Status } from "../data/model";
import { ThemeButton } from "./theme";

interface Props {
  family: Family;
  status: Status | undefined;
  onSignOut: () => void;
}

export function Header({ family, status, onSignOut }: Props): JSX.Element {
  const counts = useMemo(() => {
    const counts = { running: 0, suspended: 0, stopped: 0, snapshot: 0, layer: 0 };
    for (const { item, deleted } of family.members.values()) if (item && !deleted) counts[stateOf(item)]++;
    return counts;
  }, [family]);
  return (
    <header>
      <h1 title={status && `Version ${status.version}`}>
        <img src="icon.svg" alt="" /> Ramet
      </h1>
      <ul class="counts" aria-label="Totals">
        {(["running", "suspended", "stopped", "snapshot"] as const).map((state) => (
          <li key={state}>
            <i class={`mark ${state}`} /> <b>{counts[state].toLocaleString()}</b> {state}
            {state === "snapshot" && counts.snapshot !== 1 && "s"}
          </li>
        ))}
        {status && (
          <li>
            <b>{size(status.dataBytes)}</b> on disk
          </li>
        )}
        {status?.emulated && <li>emulated host</li>}
      </ul>
      <ThemeButton />
      <button class="quiet" onClick={onSignOut}>
        Sign out
      </button>
    </header>
  );
}
