// The newest part of one VM's history, kept current. A flood of events costs two requests a second.

import { type Api, messageOf } from "./api";
import { sleep } from "./fleet";
import { routeOf, type VmEvent } from "./model";

const READ_INTERVAL_MS = 500;
/** No event of a VM tells that one of its snapshots was deleted. */
const MAX_AGE_MS = 10_000;
const RETRY_MS = 2000;

export interface Page {
  /** Newest first. */
  events: VmEvent[];
  hasMore: boolean;
}

export interface Row {
  id: number;
  time: string;
  actor: string;
  what: string;
  result: string;
  isBad: boolean;
  durationMs: number | undefined;
  text: string;
  /** The snapshot or checkpoint that it made, if that still exists. */
  forkable: string | undefined;
}

/** Gives `show` each page, or why there is none, until `stop` is aborted. */
export async function followHistory(
  api: Pick<Api, "get" | "follow">,
  vm: string,
  query: string,
  stop: AbortSignal,
  show: (page: Page | string) => void,
): Promise<void> {
  let dueAt = 0;
  const listen = async (): Promise<void> => {
    while (!stop.aborted) {
      // The reader reports a daemon that is gone.
      await api.follow(stop, () => (dueAt = 0), `?vm=${encodeURIComponent(vm)}&all=true`).catch(() => undefined);
      await sleep(RETRY_MS);
    }
  };
  void listen();
  for (; !stop.aborted; await sleep(READ_INTERVAL_MS)) {
    if (Date.now() < dueAt) continue;
    dueAt = Date.now() + MAX_AGE_MS;
    const page = await api.get<Page>(`${routeOf(vm)}/history?order=newest&${query}`, stop).catch(messageOf);
    if (!stop.aborted) show(page);
  }
}

/** Newest first, as the events are. A command has one row, where it started. */
export function rowsOf(events: VmEvent[]): Row[] {
  const rows: Row[] = [];
  const open = new Map<string | undefined, Row>();
  for (const event of [...events].reverse()) {
    const row = rowOf(event);
    const start = event.kind === "commandExited" && open.get(event.commandId);
    if (start) Object.assign(start, { ...row, id: start.id, time: start.time });
    else rows.push(row);
    if (event.kind === "commandStarted") open.set(event.commandId, row);
    else open.delete(event.commandId);
  }
  return rows.reverse();
}

function rowOf(event: VmEvent): Row {
  const { id, time, kind, message, snapshotId, snapshotExists, parentId, user, command } = event;
  const isMade = ["checkpointed", "snapshotted"].includes(kind);
  const from = ["created", "forked"].includes(kind) ? "from " : "";
  const text = [
    event.forkId,
    parentId && `a fork of ${parentId}`,
    snapshotId && `${from}${snapshotId}${snapshotExists ? "" : " (gone)"}`,
    event.name,
    user && user !== "root" && `as ${user}:`,
    command,
    message && message !== snapshotId && (command === undefined ? message : `(${message})`),
  ];
  return {
    id,
    time,
    actor: event.actor ?? "",
    what: event.mode ?? kind.replace(/[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`),
    result: resultOf(event),
    isBad: kind === "commandExited" ? event.exitCode !== 0 : /crashed|Failed|Reached/.test(kind),
    durationMs: event.durationMs,
    text: text.filter(Boolean).join("  "),
    forkable: isMade && snapshotExists ? snapshotId : undefined,
  };
}

function resultOf({ kind, exitCode, timedOut, percent }: VmEvent): string {
  if (kind === "commandStarted") return "started";
  if (kind !== "commandExited") return percent === undefined ? "" : `${percent}%`;
  if (timedOut) return "timed out";
  return exitCode === undefined ? "lost" : `exit ${exitCode}`;
}
