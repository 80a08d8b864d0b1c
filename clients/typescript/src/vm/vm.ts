import type { Connection, Request } from "../connection.js";
import { BadRequestError, InternalError, UnsupportedOptionError } from "../errors.js";
import type { CallOptions, Method, Reply, Route, Schemas } from "../wire.js";
import { Commands, type ExecOptions, type Program, withCommand } from "./commands.js";
import { FileSystem } from "./files.js";
import { Pty } from "./pty.js";
import { Systemd } from "./systemd.js";
import { Target } from "./target.js";
import { Terminals } from "./terminals.js";

export type Fork = Schemas["Vm"] & { vmId: string; vm: Vm };
export interface Forks {
  forks: Fork[];
  pauseMicros?: number | null;
}

/** A handle of a VM. It holds no state, so any number of them can be used at once. */
export class Vm {
  readonly fs: FileSystem;
  readonly commands: Commands;
  readonly pty: Pty;
  readonly terminals: Terminals;
  readonly systemd: Systemd;
  readonly #target: Target;

  constructor(
    connection: Connection,
    readonly vmId: string,
    user?: string,
  ) {
    this.#target = new Target(connection, vmId, user);
    this.fs = new FileSystem(this.#target);
    this.commands = new Commands(this.#target);
    this.pty = new Pty(this.#target);
    this.terminals = new Terminals(this.#target);
    this.systemd = new Systemd(this.#target);
  }

  /** The same VM, with its commands, files, terminals and services used as `USER[:GROUP]`. */
  user(user: string | { username: string }): Vm {
    const name = typeof user === "string" ? user : user.username;
    if (typeof name !== "string" || !/^[\x21-\x7e]+$/.test(name)) {
      throw new BadRequestError(`${JSON.stringify(name)} is not a user's name`);
    }
    return new Vm(this.#target.connection, this.vmId, name);
  }

  /** Runs a command to its end, and wakes the VM for it. A status other than 0 is no error. */
  async exec(command: Program | ExecOptions, options?: Omit<ExecOptions, "command">): Promise<Schemas["ExecResult"]> {
    const { signal, ...body } = withCommand(command, options);
    return this.#target.call("post", "/v1/vms/{id}/exec-await", { body, signal });
  }

  /** Makes all the forks or none. One fork is also given as `vm` and `vmId`. */
  fork(options?: { count?: 1 | null } & CallOptions): Promise<Forks & { vmId: string; vm: Vm }>;
  fork(options: Schemas["ForkVm"] & CallOptions): Promise<Forks>;
  async fork({ signal, ...body }: Schemas["ForkVm"] & CallOptions = {}): Promise<Forks> {
    const { forks: made, pauseMicros } = await this.#call("post", "/v1/vms/{id}/fork", { body, signal });
    const forks = made.map((fork) => ({ ...fork, vmId: fork.id, vm: this.ref({ vmId: fork.id }) }));
    const [first, second] = forks;
    if (!first) throw new InternalError("the daemon made no fork");
    return { forks, pauseMicros, ...(second ? {} : { vmId: first.vmId, vm: first.vm }) };
  }

  /** Returns once the snapshot is safe on disk. The VM goes on. */
  snapshot(body: Schemas["SnapshotVm"] = {}): Promise<Schemas["Snapshot"]> {
    return this.#call("post", "/v1/vms/{id}/snapshot", { body });
  }

  /** A snapshot that belongs to the VM, and that a crash goes back to. */
  checkpoint(label?: string): Promise<Schemas["Snapshot"]> {
    return this.#call("post", "/v1/vms/{id}/checkpoint", { body: { label } });
  }

  /** Runs each command in a fork. The VM takes over the state of the first that succeeds. */
  race(
    commands: Program[],
    { signal, ...options }: Omit<Schemas["RaceVm"], "commands"> & CallOptions = {},
  ): Promise<Schemas["RaceResult"]> {
    return this.#call("post", "/v1/vms/{id}/race", { body: { user: this.#target.user, ...options, commands }, signal });
  }

  /** Changes the limits that it names. Null removes one. */
  setBudget(body: Schemas["ChangeBudget"]): Promise<Schemas["Budget"]> {
    return this.#call("patch", "/v1/vms/{id}/budget", { body });
  }

  /** Goes back to any snapshot. The VM keeps its id and its ports. */
  rollback(snapshot: string | { snapshotId: string }): Promise<Schemas["Vm"]> {
    const snapshotId = typeof snapshot === "string" ? snapshot : snapshot.snapshotId;
    return this.#call("post", "/v1/vms/{id}/rollback", { body: { snapshotId } });
  }

  /** Answers one `ramet-guest wait NAME`, now or to come, and wakes the VM. */
  signal(name: string, data = ""): Promise<Schemas["SignaledVm"]> {
    return this.#call("post", "/v1/vms/{id}/signal", { body: { name, data } });
  }

  getInfo(): Promise<Schemas["Vm"]> {
    return this.#call("get", "/v1/vms/{id}");
  }

  /** Changes its idle timeout, persistence, labels or wake time. */
  update(body: Schemas["ChangeVm"]): Promise<Schemas["Vm"]> {
    return this.#call("patch", "/v1/vms/{id}", { body });
  }

  resize(body: Schemas["ResizeVm"]): Promise<Schemas["Vm"]> {
    return this.#call("post", "/v1/vms/{id}/resize", { body });
  }

  /** Resumes a suspended VM, or boots a stopped one. */
  start({ signal, ...body }: Schemas["StartVm"] & CallOptions = {}): Promise<Schemas["Vm"]> {
    return this.#call("post", "/v1/vms/{id}/start", { body, signal });
  }

  suspend(): Promise<Schemas["SuspendedVm"]> {
    return this.#call("post", "/v1/vms/{id}/suspend");
  }

  /** Shuts the guest down, and keeps its disk. */
  stop(): Promise<Schemas["StoppedVm"]> {
    return this.#call("post", "/v1/vms/{id}/stop");
  }

  /** Cuts the guest's power, and keeps its disk. */
  kill(): Promise<Schemas["Vm"]> {
    return this.#call("post", "/v1/vms/{id}/kill");
  }

  /** Returns once the VM is stopped or deleted. */
  waitForExit({ signal, ...body }: Schemas["AwaitVm"] & CallOptions = {}): Promise<Schemas["ExitedVm"]> {
    return this.#call("post", "/v1/vms/{id}/await", { body, signal });
  }

  /** `forget` cancels `recreate`. */
  delete(query: { forget?: boolean } = {}): Promise<Schemas["DeletedVm"]> {
    return this.#call("delete", "/v1/vms/{id}", { query });
  }

  /** Makes a port of the guest reachable from the host. */
  publish(port: number | Schemas["Publish"]): Promise<Schemas["Port"]> {
    return this.#call("post", "/v1/vms/{id}/ports", { body: typeof port === "number" ? { port } : port });
  }

  unpublish(port: number): Promise<Schemas["PortList"]> {
    return this.#call("delete", "/v1/vms/{id}/ports/{port}", { params: [String(port)] });
  }

  /** What the guest has written to its console. */
  async logs(): Promise<string> {
    return (await this.#call("get", "/v1/vms/{id}/logs")).console;
  }

  /** All that is kept of what has happened to the VM, oldest first, or only the events of some kinds. */
  async history({ kinds, after }: { kinds?: Schemas["EventKind"][]; after?: number } = {}): Promise<Schemas["Event"][]> {
    const query = { kind: kinds?.join(","), after };
    const events: Schemas["Event"][] = [];
    for (let hasMore = true; hasMore; ) {
      const page = await this.#call("get", "/v1/vms/{id}/history", { query });
      events.push(...page.events);
      [query.after, hasMore] = [page.lastId, page.hasMore];
    }
    return events;
  }

  /** A handle of another VM, as the same user. */
  ref({ vmId }: { vmId: string }): Vm {
    return new Vm(this.#target.connection, vmId, this.#target.user);
  }

  /** What the builder of that name put on this handle. */
  with<Instance = unknown>(name: string): Instance {
    return Object.getOwnPropertyDescriptor(this, name)?.value as Instance;
  }

  /** Freestyle's, and refused. */
  optimize(): Promise<never> {
    return Promise.reject(new UnsupportedOptionError("optimize is not supported; Ramet merges layers by itself"));
  }

  /** A route about the VM as a whole, which acts as no user. */
  #call<M extends Method, R extends Route<M>>(method: M, route: R, request: Request<M, R> = {}): Promise<Reply<M, R>> {
    return this.#target.connection.call(method, route, { ...request, params: [this.vmId, ...(request.params ?? [])] });
  }
}
