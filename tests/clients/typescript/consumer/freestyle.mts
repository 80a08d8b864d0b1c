// Types that a program for Freestyle relies on.
import { type CreateVmOptions, Errors, type Vm, VmSpec, VmWith, VmWithInstance, freestyle } from "ramet";

class Counter extends VmWithInstance {
  async count(): Promise<number> {
    return Number((await this.vm.exec({ command: "count" })).stdout);
  }
}

class VmCounter extends VmWith<Counter> {
  override configureSnapshotSpec(spec: VmSpec): VmSpec {
    return this.composeSpecs(spec, new VmSpec({ aptDeps: null, systemd: { services: [{ name: "a", bash: "b" }] } }));
  }

  createInstance(): Counter {
    return new Counter();
  }
}

const options: CreateVmOptions = { memSizeGb: 1, persistence: { type: "sticky", priority: 5 }, users: null };
const spec = new VmSpec().with("counter", new VmCounter()).snapshot();
const { vm, vmId } = await freestyle.vms.create({ ...options, spec });
const other = await freestyle.vms.create({ with: { tally: new VmCounter() } });
const found = await freestyle.vms.get({ vmId, spec });

export const counts: number[] = [
  await vm.counter.count(),
  await other.vm.tally.count(),
  await found.vm.counter.count(),
];
export const bytes: Buffer = await vm.fs.readFile("/a");
export const forks: Vm[] = [(await vm.fork()).vm, ...(await vm.fork({ count: 2 })).forks.map((fork) => fork.vm)];
export const isGone = (error: unknown): boolean => error instanceof Errors.VmDeletedError && error.body.code !== "";

const two = await vm.fork({ count: 2 });
// @ts-expect-error Two forks are not one VM.
await two.vm;
// @ts-expect-error A spec has no such field.
await freestyle.vms.create({ memroy: "1G" });
// @ts-expect-error No builder has that name.
await vm.tally;
