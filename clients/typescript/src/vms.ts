import { type Connection, readLines } from "./connection.js";
import { errorFromJSON, refuseOthers } from "./failures.js";
import { lost } from "./retry.js";
import type { Builders, Instances } from "./spec/builder.js";
import { type CreateVmOptions, attach, buildersOf, prepare } from "./spec/prepare.js";
import type { VmSpec } from "./spec/spec.js";
import { Vm } from "./vm/vm.js";
import type { Query, Reply, Schemas } from "./wire.js";

export type Created<T extends Builders> = Schemas["Vm"] & { vmId: string; vm: Vm & Instances<T> };
/** An id or a name. With `spec`, the VM gets that spec's runtimes again. */
export type VmReference<T extends Builders> = string | { vmId: string; spec?: VmSpec<T> };
type None = Record<never, never>;
type Labels = { labels?: Record<string, string> };

export class Vms {
  readonly snapshots: Snapshots;
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.#connection = connection;
    this.snapshots = new Snapshots(connection);
  }

  /** Returns once a command can run in the VM. */
  async create<
    T extends Builders = None,
    S extends Builders = None,
    N extends Builders = None,
    W extends Builders = None,
  >(options: VmSpec<T> | CreateVmOptions<T, S, N, W> = {}): Promise<Created<T & S & N & W>> {
    const { reply, builders } = await build(this.#connection, "/v1/vms", options);
    return { ...reply, vmId: reply.id, vm: attach<T & S & N & W>(new Vm(this.#connection, reply.id), builders) };
  }

  /** A handle, made with no request. */
  ref<T extends Builders = None>(reference: VmReference<T>): Vm & Instances<T> {
    const { vmId, spec, ...others } = typeof reference === "string" ? { vmId: reference } : reference;
    refuseOthers("a reference to a VM", others);
    return attach<T>(new Vm(this.#connection, vmId), buildersOf(spec));
  }

  /** A handle of a VM that exists, by its id even if a name was given. Freestyle's `get` makes no request. */
  async get<T extends Builders = None>(
    reference: VmReference<T>,
  ): Promise<{ vmId: string; vm: Vm & Instances<T>; spec?: VmSpec<T> }> {
    const spec = typeof reference === "string" ? undefined : reference.spec;
    const given = this.ref(reference);
    const vmId = this.#connection.isFreestyle ? given.vmId : (await given.getInfo()).id;
    return { vmId, vm: this.ref({ vmId, spec }), spec };
  }

  /** All VMs, or with `limit` one page of them. */
  async list({ labels, ...rest }: Query<"get", "/v1/vms"> & Labels = {}): Promise<Schemas["VmList"]> {
    const query = { label: pairs(labels), ...rest };
    const all = await this.#connection.call("get", "/v1/vms", { query });
    while (all.nextCursor && rest.limit == null) {
      const page = await this.#connection.call("get", "/v1/vms", { query: { ...query, cursor: all.nextCursor } });
      all.vms.push(...page.vms);
      all.nextCursor = page.nextCursor;
    }
    return all;
  }

  async delete(reference: string | { vmId: string; forget?: boolean }): Promise<Schemas["DeletedVm"]> {
    const { vmId, ...query } = typeof reference === "string" ? { vmId: reference } : reference;
    return this.ref({ vmId }).delete(query);
  }
}

export class Snapshots {
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Builds a spec into a snapshot. Asked for again, it gives the same one. */
  async create(options: VmSpec | CreateVmOptions): Promise<Schemas["Snapshot"]> {
    return (await build(this.#connection, "/v1/vms/snapshots", options)).reply;
  }

  /** Freestyle's other name for `create`. */
  ensure(options: VmSpec | CreateVmOptions): Promise<Schemas["Snapshot"]> {
    return this.create(options);
  }

  get(snapshot: string | { snapshotId: string }): Promise<Schemas["SnapshotDetails"]> {
    const params = [typeof snapshot === "string" ? snapshot : snapshot.snapshotId];
    return this.#connection.call("get", "/v1/vms/snapshots/{id}", { params });
  }

  /** All snapshots, or with `limit` one page of them. */
  async list({ labels, ...rest }: Query<"get", "/v1/vms/snapshots"> & Labels = {}): Promise<Schemas["SnapshotList"]> {
    const query = { label: pairs(labels), ...rest };
    const all = await this.#connection.call("get", "/v1/vms/snapshots", { query });
    while (all.nextCursor && rest.limit == null) {
      const next = { ...query, cursor: all.nextCursor };
      const page = await this.#connection.call("get", "/v1/vms/snapshots", { query: next });
      all.snapshots.push(...page.snapshots);
      all.nextCursor = page.nextCursor;
    }
    return all;
  }

  async delete(
    snapshot: string | { snapshotId: string; forget?: boolean },
  ): Promise<Schemas["DeletedSnapshot"] & { snapshotId: string }> {
    const { snapshotId, ...query } = typeof snapshot === "string" ? { snapshotId: snapshot } : snapshot;
    const deleted = await this.#connection.call("delete", "/v1/vms/snapshots/{id}", { params: [snapshotId], query });
    return { ...deleted, snapshotId: deleted.id };
  }
}

function pairs(labels: Record<string, string> = {}): string[] {
  return Object.entries(labels).map(([name, value]) => `${name}=${value}`);
}

async function build<R extends "/v1/vms" | "/v1/vms/snapshots">(
  connection: Connection,
  route: R,
  options: VmSpec | CreateVmOptions,
): Promise<{ reply: Reply<"post", R>; builders: Builders }> {
  const { body, builders, logger, signal } = await prepare(options);
  const request = { body, signal, accept: logger && "application/x-ndjson" };
  const to: "/v1/vms" | "/v1/vms/snapshots" = route;
  const reply = logger
    ? await connection.send("post", to, request, (stream) => follow(stream, logger, signal))
    : await connection.call("post", to, request);
  return { reply: reply as Reply<"post", R>, builders };
}

async function follow(stream: Response, logger: (message: string) => void, signal?: AbortSignal): Promise<unknown> {
  for await (const update of readLines<Schemas["Update"]>(stream, signal)) {
    if (update.type === "done") return update.result;
    if (update.type === "failed") throw errorFromJSON(update);
    if (update.type === "layer") logger(`${update.state}: ${update.title}`);
    else if (update.type === "output") logger(update.text.trimEnd());
    else if (update.message) logger(update.message);
  }
  throw lost("the daemon's reply ended before the build did");
}
