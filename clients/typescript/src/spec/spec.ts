import { BadRequestError } from "../errors.js";
import type { Schemas } from "../wire.js";
import type { AddedFields, Builders, DefaultField, VmWithLike } from "./builder.js";
import { NESTING, type SpecOptions, type SystemdServiceInput, merge } from "./options.js";

type None = Record<never, never>;
type Field<K extends keyof SpecOptions> = NonNullable<SpecOptions[K]>;

/** Builders by the name that their instance gets on the VM, or the names of the daemon's runtimes. */
export type With<T extends Builders> = T | Schemas["Runtime"][];
export type VmWaitForConfig = Partial<Omit<SystemdServiceInput, "mode" | "exec" | "bash">> & {
  intervalSeconds?: number;
};

interface AddBuilder<T extends Builders> {
  <K extends string, B extends VmWithLike>(name: K, builder: B): VmSpec<T & Record<K, B> & AddedFields<B>>;
  <B extends VmWithLike>(builder: B): VmSpec<T & Record<DefaultField<B>, B> & AddedFields<B>>;
}

/** Programs for Freestyle name these units in `after`. */
const [RUN_PREFIX, WAIT_PREFIX] = ["freestyle-run-command-", "freestyle-wait-for-"];

/** Describes a machine. Each method changes this spec and returns it. */
export class VmSpec<T extends Builders = None> {
  raw: SpecOptions;
  /** Adds a builder, such as a runtime. The builders are also its properties. */
  readonly with: AddBuilder<T> & Partial<T>;

  constructor({ with: given, ...raw }: SpecOptions & { with?: With<T> } = {}) {
    this.raw = Array.isArray(given) ? merge(raw, { runtimes: given }) : raw;
    const add = (first: string | VmWithLike, second?: VmWithLike): this => {
      const [name, value] = typeof first === "string" ? [first, second] : [defaultField(first), first];
      if (typeof value?.createInstance !== "function") {
        throw new BadRequestError(`with: ${name} needs a builder, such as new VmNodeJs()`);
      }
      Object.defineProperty(add, name, { value, enumerable: true, configurable: true });
      return this;
    };
    this.with = add as unknown as AddBuilder<T> & Partial<T>;
    if (!Array.isArray(given))
      for (const [name, builder] of Object.entries(given ?? {})) if (builder) add(name, builder);
  }

  get builders(): Partial<T> {
    return { ...this.with };
  }

  /** Freestyle's runtime packages call it when they compose specs. */
  getBuilderDiscriminators(): Record<string, string | undefined> {
    return Object.fromEntries(Object.keys(this.with).map((name) => [name, this.getBuilderDiscriminator(name)]));
  }

  getBuilderDiscriminator(name: string): string | undefined {
    return name in this.builders ? (this.raw.discriminator ?? undefined) : undefined;
  }

  /** Lays any fields of a spec over these. */
  set(options: SpecOptions): this {
    this.raw = merge(this.raw, options);
    return this;
  }

  /** Makes all that was said so far a nested spec, whose layers are built before any that follow. */
  snapshot(): this {
    this.raw = { snapshot: new VmSpec({ ...this.raw, with: this.builders as Builders }) };
    for (const name of Object.keys(this.with)) Reflect.deleteProperty(this.with, name);
    return this;
  }

  /** The nested spec, which is made if there is none. */
  ensureSnapshot(): VmSpec {
    const field = NESTING.find((name) => this.raw[name]) ?? "snapshot";
    const { discriminator, skipCache } = this.raw;
    const inner = this.raw[field] ?? { discriminator, skipCache };
    const spec = inner instanceof VmSpec ? inner : toSpec(inner);
    this.raw = { ...this.raw, [field]: spec };
    return spec;
  }

  image(image: string): this {
    return this.set({ image });
  }

  baseImage(baseImage: Field<"baseImage">): this {
    return this.set({ baseImage });
  }

  cpus(cpus: number): this {
    return this.set({ cpus });
  }

  memory(memory: Field<"memory">): this {
    return this.set({ memory });
  }

  disk(disk: Field<"disk">): this {
    return this.set({ disk });
  }

  env(env: Field<"env">): this {
    return this.set({ env });
  }

  user(user: string): this {
    return this.set({ user });
  }

  workdir(workdir: string): this {
    return this.set({ workdir });
  }

  apt(...apt: string[]): this {
    return this.set({ apt });
  }

  users(users: Field<"users">): this {
    return this.set({ users });
  }

  groups(groups: Field<"groups">): this {
    return this.set({ groups });
  }

  repo(repo: string, path: string, options: Omit<Schemas["Repo"], "repo" | "path"> = {}): this {
    return this.set({ git: { config: {}, repos: [{ repo, path, ...options }] } });
  }

  files(files: Field<"files">): this {
    return this.set({ files });
  }

  /** Shell commands that run once, in the build. Each is a layer. */
  setup(...setup: Field<"setup">): this {
    return this.set({ setup });
  }

  systemdService(service: SystemdServiceInput): this {
    return this.set({ systemd: { services: [service] } });
  }

  /** Shell commands that run once, in order, as one-shot services. */
  runCommands(...commands: string[]): this {
    for (const bash of commands.map((command) => command.trim()).filter(Boolean)) {
      this.#addInOrder(RUN_PREFIX, { bash, deleteAfterSuccess: true });
    }
    return this;
  }

  /** The build goes on once the command succeeds. It follows those of `runCommands`. */
  waitFor(command: string, { intervalSeconds = 2, ...service }: VmWaitForConfig = {}): this {
    if (!command.trim()) throw new BadRequestError("waitFor needs a command");
    if (!(Number.isFinite(intervalSeconds) && intervalSeconds > 0)) {
      throw new BadRequestError(`intervalSeconds must be above 0, not ${intervalSeconds}`);
    }
    const bash = `until (\n${command.trim()}\n); do sleep ${intervalSeconds}; done`;
    return this.#addInOrder(WAIT_PREFIX, { timeoutSec: 0, ...service, bash });
  }

  idleTimeoutSeconds(idleTimeoutSeconds: number | null): this {
    return this.set({ idleTimeoutSeconds });
  }

  waitForReadySignal(waitForReadySignal = true): this {
    return this.set({ waitForReadySignal });
  }

  readySignalTimeoutSeconds(readySignalTimeoutSeconds: number): this {
    return this.set({ readySignalTimeoutSeconds });
  }

  discriminator(discriminator: string): this {
    return this.set({ discriminator });
  }

  skipCache(): this {
    return this.set({ skipCache: true });
  }

  // Freestyle's names.

  vcpuCount(vcpuCount: number): this {
    return this.set({ vcpuCount });
  }

  memSizeGb(memSizeGb: number): this {
    return this.set({ memSizeGb });
  }

  rootfsSizeGb(rootfsSizeGb: number): this {
    return this.set({ rootfsSizeGb });
  }

  aptDeps(...aptDeps: string[]): this {
    return this.set({ aptDeps });
  }

  additionalFiles(additionalFiles: Field<"additionalFiles">): this {
    return this.set({ additionalFiles });
  }

  #addInOrder(prefix: string, service: Partial<SystemdServiceInput>): this {
    const names = (this.raw.systemd?.services ?? []).map(({ name }) => name);
    const previous = names.filter((name) => name.startsWith(RUN_PREFIX) || name.startsWith(WAIT_PREFIX)).slice(-1);
    let number = 1;
    while (names.includes(prefix + number)) number++;
    const [after, requires] = [service.after, service.requires].map((units) => [...(units ?? []), ...previous]);
    return this.systemdService({ ...service, name: service.name ?? prefix + number, mode: "oneshot", after, requires });
  }
}

/** Freestyle's older form of a spec. */
export class VmTemplate<T extends Builders = None> {
  raw: SpecOptions;
  readonly with: Partial<T>;

  constructor({ with: builders, ...raw }: SpecOptions & { with?: T } = {}) {
    this.raw = raw;
    this.with = builders ?? {};
  }
}

export type AnySpec = VmSpec | VmTemplate | SpecOptions;

/** It looks at the shape and not the class, since a runtime package brings Freestyle's own. */
export function isSpec(value: object): value is VmSpec | VmTemplate {
  return "raw" in value && "with" in value;
}

/** A new `VmSpec` with the same fields and builders. */
export function toSpec(given: AnySpec): VmSpec<Builders> {
  return new VmSpec<Builders>(isSpec(given) ? { ...given.raw, with: { ...given.with } } : given);
}

function defaultField(builder: VmWithLike): string {
  const kind = builder.constructor as { name: string; defaultField?: string; defaultName?: string };
  return builder.defaultField ?? kind.defaultField ?? kind.defaultName ?? kind.name.replace(/^Vm/, "").toLowerCase();
}
