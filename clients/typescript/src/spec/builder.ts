// Builders: objects that add to a spec, and then give its VM an object of their own.
import type { Vm } from "../vm/vm.js";
import type { VmBaseImage } from "./base-image.js";
import { NESTING, type SpecOptions, merge } from "./options.js";
import { type AnySpec, VmSpec, VmTemplate, toSpec } from "./spec.js";

type Later<T> = T | Promise<T>;
type None = Record<never, never>;

/** All that is asked of a builder, so that one from Freestyle's packages will do. */
export interface VmWithLike<Instance = unknown> {
  readonly defaultField?: string;
  createInstance(): Instance;
}

export type Builders = Record<string, VmWithLike>;
export type Instances<T extends Builders> = { [K in keyof T]: ReturnType<T[K]["createInstance"]> };
export type DefaultField<B extends VmWithLike> = NonNullable<B["defaultField"]>;
export type AddedFields<B> = B extends VmWith<unknown, infer Added, string> ? Added : None;

/** What a builder puts on a VM. */
export class VmWithInstance {
  declare vm: Vm;

  _init(vm: Vm): this {
    this.vm = vm;
    return this;
  }
}

export abstract class VmWith<Instance = VmWithInstance, Added extends Builders = None, Field extends string = string> {
  declare instance: Instance;
  /** Its name on the VM where `spec.with(builder)` gives none. Default: the class's, less `Vm`, in lower case. */
  declare readonly defaultField?: Field;
  /** The builders that this one adds to the spec. It is only a type. */
  declare protected readonly added?: Added;

  abstract createInstance(): Instance;

  /** Changes the spec that the builder was added to. */
  configureSpec?(spec: VmSpec): Later<VmSpec>;
  /** Changes the spec that is nested in that one, and so is built first. */
  configureSnapshotSpec?(spec: VmSpec): Later<VmSpec>;
  configureBaseImage?(image: VmBaseImage): Later<VmBaseImage>;
  /** Changes the options of the create. */
  configure?(options: SpecOptions): Later<SpecOptions>;
  configureTemplate?(template: VmTemplate): Later<VmTemplate>;
  configureNestedTemplate?(template: VmTemplate): Later<VmTemplate>;

  protected compose(...all: SpecOptions[]): SpecOptions {
    return merge(...all);
  }

  protected composeSpecs(...all: VmSpec[]): VmSpec {
    return compose(all);
  }

  protected composeTemplates(...all: VmTemplate[]): VmTemplate {
    const spec = compose(all);
    return new VmTemplate({ ...spec.raw, with: spec.builders as Builders });
  }
}

/** Joins specs level by level. */
export function compose(all: AnySpec[]): VmSpec {
  const specs = all.map(toSpec);
  const raw = merge(...specs.map((spec) => spec.raw));
  for (const field of NESTING) {
    const nested = specs.flatMap((spec) => spec.raw[field] ?? []);
    if (nested.length > 1) raw[field] = compose(nested);
  }
  return new VmSpec({ ...raw, with: Object.assign({}, ...specs.map((spec) => spec.builders)) as Builders });
}
