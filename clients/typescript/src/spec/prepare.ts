// From the options of a create to the body of its request, by way of its builders.
import { BadRequestError } from "../errors.js";
import type { Vm } from "../vm/vm.js";
import type { CallOptions, Schemas } from "../wire.js";
import { VmBaseImage } from "./base-image.js";
import { type Builders, type Instances, type VmWith, type VmWithInstance, compose } from "./builder.js";
import { NESTING, type SpecOptions, type SystemdServiceInput, copy } from "./options.js";
import { type AnySpec, VmSpec, VmTemplate, type With, isSpec, toSpec } from "./spec.js";

/** Each place that can hold builders has a parameter of its own, so that all of them reach the VM's type. */
export type CreateVmOptions<
  T extends Builders = Record<never, never>,
  S extends Builders = T,
  N extends Builders = T,
  W extends Builders = T,
> = Omit<SpecOptions, (typeof NESTING)[number]> &
  CallOptions & {
    spec?: VmSpec<T> | SpecOptions | null;
    snapshot?: VmSpec<S> | SpecOptions | null;
    template?: VmTemplate<N> | SpecOptions | null;
    with?: With<W>;
    /** Is given each layer of the build as it begins, and the output of its steps. */
    logger?: (message: string) => void;
  };

/** As the daemon's limit, which a spec that holds itself would never reach. */
const MAX_DEPTH = 32;
/** Where programs for Freestyle expect a service's `bash`. */
const SCRIPTS = "/opt/freestyle/scripts";

export async function prepare(given: VmSpec | CreateVmOptions) {
  const { logger, signal, ...options }: CreateVmOptions = isSpec(given) ? { spec: given } : given;
  const outer = clone(options as SpecOptions, 0);
  if (outer.raw.spec && outer.raw.snapshot) {
    let innermost = outer.raw.spec as VmSpec;
    while (nested(innermost)) innermost = innermost.ensureSnapshot();
    innermost.raw.snapshot = outer.raw.snapshot;
    delete outer.raw.snapshot;
  }
  // The builders beside a spec are its own. With no spec, one that can change the options does just that.
  const builders = outer.builders as Builders;
  for (const [name, builder] of Object.entries(builders)) {
    if (nested(outer) || !(builder as VmWith).configure) outer.ensureSnapshot().with(name, builder);
  }
  let raw = await applyInside(outer.raw, 0, false);
  const all = { ...buildersOf(raw), ...builders };
  for (const builder of Object.values(all) as VmWith[]) raw = (await builder.configure?.(raw)) ?? raw;
  return { body: toWire(raw, 0), builders: all, logger, signal };
}

function nested(spec: VmSpec): AnySpec | undefined {
  return spec.raw.spec ?? spec.raw.snapshot ?? spec.raw.template ?? undefined;
}

function deeper(depth: number): number {
  if (depth >= MAX_DEPTH) throw new BadRequestError(`specs can be nested at most ${MAX_DEPTH} deep`);
  return depth + 1;
}

function clone(given: AnySpec, depth: number): VmSpec<Builders> {
  const cloned = toSpec(given);
  const { spec, snapshot, template, ...own } = cloned.raw;
  cloned.raw = copy(own);
  for (const [field, inner] of Object.entries({ spec, snapshot, template })) {
    if (inner) cloned.set({ [field]: clone(inner, deeper(depth)) });
  }
  return cloned;
}

async function applyInside(raw: SpecOptions, depth: number, isTemplate: boolean): Promise<SpecOptions> {
  const applied = { ...raw };
  for (const field of NESTING) {
    const inner = raw[field];
    if (inner) applied[field] = await apply(toSpec(inner), deeper(depth), isTemplate || field === "template");
  }
  return applied;
}

/** Lets each builder of a spec change it, and then those of the specs inside it. */
async function apply(start: VmSpec<Builders>, depth: number, isTemplate: boolean): Promise<VmSpec> {
  let spec = start;
  for (const builder of Object.values(start.builders) as VmWith[]) {
    // A builder may know only one of the two forms, and each describes the same thing.
    const pick = (forSpec?: VmWith["configureSpec"], forTemplate?: VmWith["configureTemplate"]) =>
      forTemplate && (isTemplate || !(builder.configureSpec ?? builder.configureSnapshotSpec))
        ? (it: VmSpec) => forTemplate.call(builder, new VmTemplate({ ...it.raw, with: it.builders as Builders }))
        : forSpec?.bind(builder);
    const own = pick(builder.configureSpec, builder.configureTemplate);
    const inner = pick(builder.configureSnapshotSpec, builder.configureNestedTemplate);
    if (own) spec = keepFields(spec, await own(spec));
    if (builder.configureBaseImage) {
      const image = new VmBaseImage(spec.raw.baseImage ?? undefined);
      const base = image.hasFromInstruction() ? image : new VmBaseImage("FROM debian").from(image);
      spec.baseImage(await builder.configureBaseImage(base));
    }
    if (inner) {
      const before = spec.ensureSnapshot();
      const field = NESTING.find((name) => spec.raw[name] === before) ?? "snapshot";
      spec.raw[field] = keepFields(before, await inner(before));
    }
  }
  spec.raw = await applyInside(spec.raw, depth, isTemplate);
  return spec;
}

/** Freestyle's own classes drop the fields that they do not know, and nested specs of ours. */
function keepFields(before: VmSpec, after: AnySpec): VmSpec<Builders> {
  const spec = toSpec(after);
  if (after instanceof VmSpec || after instanceof VmTemplate) return spec;
  const kept = Object.entries(spec.raw).filter(([, value]) => value !== undefined);
  const [old, added] = [nested(before), nested(spec)];
  spec.raw = { ...before.raw, ...Object.fromEntries(kept) };
  if (old && added && old !== added) {
    spec.raw = { ...spec.raw, spec: undefined, template: undefined, snapshot: compose([old, added]) };
  }
  return spec;
}

/** The builders at every depth. An outer one wins its name. */
export function buildersOf(given: AnySpec | undefined, depth = 0): Builders {
  if (!given) return {};
  const spec = toSpec(given);
  return { ...buildersOf(nested(spec), deeper(depth)), ...(spec.builders as Builders) };
}

export function attach<T extends Builders>(vm: Vm, builders: Builders): Vm & Instances<T> {
  for (const [name, builder] of Object.entries(builders)) {
    const instance = builder.createInstance() as Partial<VmWithInstance>;
    instance._init?.(vm);
    Object.defineProperty(vm, name, { value: instance, enumerable: true });
  }
  return vm as Vm & Instances<T>;
}

function toWire(given: AnySpec, depth: number): Schemas["Spec"] {
  const { runtimes, ...wire } = toSpec(given).raw;
  for (const field of NESTING) {
    const inner = wire[field];
    if (inner) wire[field] = toWire(inner, deeper(depth)) as SpecOptions;
  }
  if (wire.baseImage && "toRaw" in wire.baseImage) wire.baseImage = wire.baseImage.toRaw();
  const withoutScript = ({ bash, ...service }: SystemdServiceInput): SystemdServiceInput => {
    if (!bash) return service;
    if (service.exec?.length) throw new BadRequestError(`the service ${service.name} has both exec and bash`);
    const path = `${SCRIPTS}/${service.name}.sh`;
    const content = bash.startsWith("#!") ? bash : `#!/bin/bash\n${bash}`;
    wire.additionalFiles = { ...wire.additionalFiles, [path]: { content } };
    return { ...service, exec: [`/bin/bash ${path}`] };
  };
  wire.services &&= wire.services.map(withoutScript);
  wire.systemd &&= { ...wire.systemd, services: wire.systemd.services?.map(withoutScript) };
  return { ...wire, with: runtimes } as Schemas["Spec"];
}
