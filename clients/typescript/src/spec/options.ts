// The fields of one spec, and laying those of one over another's.
import type { Schemas } from "../wire.js";
import type { VmBaseImage } from "./base-image.js";
import type { VmSpec, VmTemplate } from "./spec.js";

/** Null counts as absent, in the API as in Freestyle's types. */
type Loose<T> = T extends (infer Item)[]
  ? Loose<Item>[]
  : T extends object
    ? { [K in keyof T]: undefined extends T[K] ? Loose<T[K]> | null : Loose<T[K]> }
    : T;

/** A service, which may have a script in `bash` in place of `exec`. */
export type SystemdServiceInput = Loose<Schemas["Service"]> & { bash?: string };

type Replaced = "with" | "spec" | "snapshot" | "template" | "baseImage" | "services" | "systemd";

/** The API's spec, with the SDK's classes allowed in it. */
export type SpecOptions = Loose<Omit<Schemas["Spec"], Replaced>> & {
  /** What the API calls `with`. */
  runtimes?: Schemas["Runtime"][];
  spec?: VmSpec | SpecOptions | null;
  snapshot?: VmSpec | SpecOptions | null;
  template?: VmTemplate | SpecOptions | null;
  baseImage?: VmBaseImage | Schemas["BaseImage"] | null;
  services?: SystemdServiceInput[] | null;
  systemd?: { services?: SystemdServiceInput[] | null; patchedServices?: SystemdServiceInput[] | null } | null;
};

type Table = Record<string, unknown>;

/** Each holds the spec that is built first. */
export const NESTING = ["spec", "snapshot", "template"] as const;
/** In these lists, an entry replaces an earlier one with the same value of that field. */
const IDENTIFIED_BY: Record<string, string> = {
  users: "name",
  groups: "name",
  services: "name",
  patchedServices: "name",
  repos: "path",
  gitRepos: "path",
  ports: "port",
  publish: "port",
};
/** Tables whose keys are the user's own, and whose entries are replaced whole. */
const FREE_TABLES = ["env", "labels", "files", "additionalFiles"];
const MERGED_TABLES = ["systemd", "git", "config", "network"];

/** Later values win, and lists and tables are joined. No argument is changed. */
export function merge<T extends object>(...all: T[]): T {
  const merged: Table = {};
  for (const [name, value] of all.flatMap((one) => Object.entries(one) as [string, unknown][])) {
    if (value !== undefined) merged[name] = join(name, merged[name], value);
  }
  return merged as T;
}

function join(name: string, old: unknown, value: unknown): unknown {
  if (Array.isArray(value)) {
    const both = [...((old ?? []) as unknown[]), ...(value as unknown[])];
    if (name === "setup") return both;
    const field = IDENTIFIED_BY[name];
    return [...new Map(both.map((item) => [field ? (item as Table)[field] : item, item])).values()];
  }
  if (!isPlain(old)) return value;
  if (FREE_TABLES.includes(name)) return { ...old, ...(value as Table | null) };
  return [...MERGED_TABLES, ...NESTING].includes(name) ? merge(old, (value ?? {}) as Table) : value;
}

function isPlain(value: unknown): value is Table {
  return typeof value === "object" && value !== null && Object.getPrototypeOf(value) === Object.prototype;
}

/** Copies plain tables and lists, so that a builder's changes stay out of its caller's spec. */
export function copy<T>(value: T): T {
  if (Array.isArray(value)) return value.map(copy) as T;
  return isPlain(value) ? (Object.fromEntries(Object.entries(value).map(([k, v]) => [k, copy(v)])) as T) : value;
}
