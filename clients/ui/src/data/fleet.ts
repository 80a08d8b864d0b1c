// A copy of the daemon's VMs and snapshots that follows its events. None of its requests wakes a VM.

import { type Api, ApiError, messageOf } from "./api";
import { buildFamily, type Family } from "./family";
import { type Item, isVm, routeOf, type Snapshot, type Vm } from "./model";

const PAGE_ENTRIES = 1000;
/** With more changes than this, reading the lists again is cheaper than asking for each. */
const MAX_SINGLE_READS = 64;
/** A browser has six connections to a host; the rest are for events and verbs. */
const READS_AT_ONCE = 3;
const SETTLE_MS = 100;
const MIN_RETRY_MS = 500;
const MAX_RETRY_MS = 5000;
/** These can come in floods, and change nothing in a VM's row. */
const CHATTER = new Set(["progress", "waiting", "signaled", "checkpointed", "checkpointFailed"]);

export type Link = { state: "connecting" | "live" } | { state: "lost"; why: string };

interface Page {
  vms?: Vm[];
  snapshots?: Snapshot[];
  nextCursor: string | null;
}

export const sleep = (ms: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, ms));

function unlessGone(error: unknown): undefined {
  if (error instanceof ApiError && [404, 410].includes(error.status)) return undefined;
  throw error;
}

export class Fleet {
  /** Replaced at each change. */
  family: Family = { roots: [], members: new Map() };
  link: Link = { state: "connecting" };
  /** The one item whose details are shown. */
  private watched: string | undefined;
  /** The others that have changed in those details since they were read. */
  private readonly dated = new Set<string>();
  private living = new Map<string, Item>();
  private readonly departed = new Map<string, Item>();
  private readonly stale = new Set<string>();
  private isAllStale = false;
  private wake = (): void => undefined;

  constructor(
    private readonly api: Pick<Api, "get" | "follow">,
    private readonly onChange: () => void,
  ) {}

  /** Has one item read again, or without an id all of them. */
  readonly refresh = (id?: string): void => {
    if (id) this.stale.add(id);
    else this.isAllStale = true;
    this.wake();
  };

  watch(id: string | undefined): void {
    this.watched = id;
    if (id && this.dated.delete(id)) this.refresh(id);
  }

  private readonly hear = (id?: string, kind = ""): void => {
    if (id && id !== this.watched && CHATTER.has(kind)) return void this.dated.add(id);
    if (id) this.dated.delete(id);
    this.refresh(id);
  };

  /** Keeps the copy current, across restarts of the daemon, until `stop` is aborted. */
  async follow(stop: AbortSignal): Promise<void> {
    for (let delay = MIN_RETRY_MS; ; delay = Math.min(2 * delay, MAX_RETRY_MS)) {
      const attempt = new AbortController();
      const end = (): void => attempt.abort();
      stop.addEventListener("abort", end);
      const work = [this.api.follow(attempt.signal, this.hear), this.catchUp(attempt.signal)];
      const why = await Promise.race(work).then(() => "The daemon has gone.", messageOf);
      stop.removeEventListener("abort", end);
      end();
      if (stop.aborted) return;
      if (this.link.state === "live") delay = MIN_RETRY_MS;
      this.link = { state: "lost", why };
      this.onChange();
      await sleep(delay);
      if (stop.aborted) return;
    }
  }

  /** One round at a time, so that an older answer never replaces a newer one. */
  private async catchUp(signal: AbortSignal): Promise<void> {
    for (;;) {
      if (!this.isAllStale && this.stale.size === 0) await new Promise<void>((wake) => (this.wake = wake));
      await sleep(SETTLE_MS);
      if (signal.aborted) return;
      const ids = [...this.stale];
      const readsAll = this.isAllStale || ids.length > MAX_SINGLE_READS;
      this.stale.clear();
      this.isAllStale = false;
      const living = await (readsAll ? this.readAll(signal) : this.readSome(ids, signal));
      if (signal.aborted) return;
      this.adopt(living);
      if (readsAll) this.link = { state: "live" };
      this.onChange();
    }
  }

  private async readAll(signal: AbortSignal): Promise<Map<string, Item>> {
    const list = async (route: string): Promise<Item[]> => {
      const pages: Item[][] = [];
      for (let cursor = ""; ;) {
        const page = await this.api.get<Page>(`${route}limit=${PAGE_ENTRIES}${cursor}`, signal);
        pages.push(page.vms ?? page.snapshots ?? []);
        if (!page.nextCursor) return pages.flat();
        cursor = `&cursor=${encodeURIComponent(page.nextCursor)}`;
      }
    };
    const lists = await Promise.all(["/v1/vms?", "/v1/vms/snapshots?", "/v1/vms/snapshots?layers=true&"].map(list));
    return new Map(lists.flat().map((item) => [item.id, item]));
  }

  private async readSome(ids: string[], signal: AbortSignal): Promise<Map<string, Item>> {
    // New items keep the order of their events, since those of one second have the same time.
    const read = new Map<string, Item | undefined>(ids.map((id) => [id, undefined]));
    const unread = ids.values();
    const reader = async (): Promise<void> => {
      for (const id of unread) {
        const item = await this.api.get<Item>(routeOf(id), signal).catch(unlessGone);
        read.set(id, item);
        // No event tells of a cached layer.
        const base = item && isVm(item) && item.snapshotId;
        if (base && !this.living.has(base) && !this.family.members.has(base) && !read.has(base)) {
          read.set(base, undefined);
          read.set(base, await this.api.get<Item>(routeOf(base), signal).catch(unlessGone));
        }
      }
    };
    await Promise.all(Array.from({ length: READS_AT_ONCE }, reader));
    const living = new Map(this.living);
    for (const [id, item] of read) {
      if (item) living.set(id, item);
      else living.delete(id);
    }
    return living;
  }

  private adopt(living: Map<string, Item>): void {
    for (const [id, item] of this.living) if (!living.has(id)) this.departed.set(id, item);
    this.living = living;
    // A cached layer is worth a row only as the origin of a VM. Checkpoints are in their VM's history.
    const bases = new Set([...living.values()].map((item) => isVm(item) && item.snapshotId));
    const shown = [...living].filter(([id, item]) => isVm(item) || (item.isLayer ? bases.has(id) : !item.checkpoint));
    this.family = buildFamily(new Map(shown), this.departed);
    for (const id of this.departed.keys()) if (!this.family.members.get(id)?.deleted) this.departed.delete(id);
  }
}
