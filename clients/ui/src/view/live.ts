// Hooks that keep what the page shows current. A hidden tab asks for nothing: a browser has only six
// connections to a host for all of its tabs, and following events takes one.

import { useEffect, useMemo, useRef, useState } from "preact/hooks";

import type { Api } from "../data/api";
import { Fleet } from "../data/fleet";
import { followHistory, type Page } from "../data/history";
import type { Status, Usage } from "../data/model";

const MAX_USAGE_IDS = 100;
const USAGE_INTERVAL_MS = 5000;
/** Scrolling asks for nothing until it rests. */
const REST_MS = 200;
/** A status walks the whole data directory. */
const STATUS_INTERVAL_MS = 15_000;

function useVisible(): boolean {
  const [visible, setVisible] = useState(!document.hidden);
  useEffect(() => {
    const look = (): void => setVisible(!document.hidden);
    document.addEventListener("visibilitychange", look);
    return () => document.removeEventListener("visibilitychange", look);
  }, []);
  return visible;
}

export function useFleet(api: Api): Fleet {
  const [, setChanges] = useState(0);
  const fleet = useMemo(() => new Fleet(api, () => setChanges((count) => count + 1)), [api]);
  const visible = useVisible();
  useEffect(() => {
    const stop = new AbortController();
    if (visible) void fleet.follow(stop.signal);
    return () => stop.abort();
  }, [fleet, visible]);
  return fleet;
}

/** The page, or why there is none. */
export function useHistory(api: Api, vm: string, query: string): Page | string | undefined {
  const [page, setPage] = useState<Page | string>();
  const visible = useVisible();
  useEffect(() => {
    const stop = new AbortController();
    if (visible) void followHistory(api, vm, query, stop.signal, setPage);
    return () => stop.abort();
  }, [api, vm, query, visible]);
  return page;
}

/** Measures `ids` now and then, and soon after any change, with one request at a time. */
export function useUsage(api: Api, fleet: Fleet, ids: string[]): ReadonlyMap<string, Usage> {
  const [usage, setUsage] = useState(new Map<string, Usage>());
  const query = [...new Set(ids)]
    .slice(0, MAX_USAGE_IDS)
    .map((id) => `id=${encodeURIComponent(id)}`)
    .join("&");
  const wanted = useRef({ query, dueAt: 0 });
  useEffect(() => void (wanted.current = { query, dueAt: Date.now() + REST_MS }), [query]);
  useEffect(() => void (wanted.current.dueAt = Math.min(wanted.current.dueAt, Date.now() + REST_MS)), [fleet.family]);

  const isOn = useVisible() && fleet.link.state === "live";
  useEffect(() => {
    let isBusy = false;
    const measure = async (): Promise<void> => {
      const { query, dueAt } = wanted.current;
      if (!isOn || isBusy || !query || Date.now() < dueAt) return;
      isBusy = true;
      wanted.current.dueAt = Date.now() + USAGE_INTERVAL_MS;
      // The fleet reports a daemon that is gone.
      const reply = await api.get<{ usage: Usage[] }>(`/v1/usage?${query}`).catch(() => undefined);
      isBusy = false;
      if (!reply) return;
      const found = new Map(reply.usage.map((one) => [one.id, one]));
      setUsage(found);
      // No event tells of a VM that was listed while it was being made, and then failed.
      for (const id of new URLSearchParams(query).getAll("id")) if (!found.has(id)) fleet.refresh(id);
    };
    const timer = setInterval(() => void measure(), REST_MS);
    return () => clearInterval(timer);
  }, [api, fleet, isOn]);
  return usage;
}

/** Asks again only after a change. */
export function useStatus(api: Api, fleet: Fleet): Status | undefined {
  const [status, setStatus] = useState<Status>();
  const askedAt = useRef(0);
  useEffect(() => {
    if (fleet.link.state !== "live") return;
    const ask = (): void => {
      askedAt.current = Date.now();
      api.get<Status>("/v1/status").then(setStatus, () => undefined);
    };
    const timer = setTimeout(ask, Math.max(0, askedAt.current + STATUS_INTERVAL_MS - Date.now()));
    return () => clearTimeout(timer);
  }, [api, fleet.family, fleet.link.state]);
  return status;
}
