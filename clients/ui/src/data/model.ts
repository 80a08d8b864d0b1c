// The parts of the API's bodies that the page reads.

export type VmState = "running" | "suspended" | "stopped";

interface Stored {
  id: string;
  name: string | null;
  cpus: number;
  memoryBytes: number;
  diskBytes: number;
  image: string;
  labels: Record<string, string>;
  persistence: { type: "sticky" | "ephemeral" | "persistent"; deleteEvent?: "OnSuspend" | "OnStop" };
  createdAt: string;
}

export interface Vm extends Stored {
  state: VmState;
  parentId: string | null;
  snapshotId: string | null;
  vmInstanceId: string;
  ports: { port: number; url: string; error?: string }[];
  lastExit: { reason: string; message: string | null } | null;
  progress?: { percent: number | null; message: string | null } | null;
  waitingFor?: string[];
  budget?: { limits: Amounts; used: Amounts; reached: string | null } | null;
}

export interface Amounts {
  timeSeconds: number | null;
  cpuSeconds: number | null;
  commands: number | null;
  forks: number | null;
  networkBytes: number | null;
  cost: string | null;
}

export interface Snapshot extends Stored {
  sourceVmId: string;
  hasMemory: boolean;
  isLayer: boolean;
  checkpoint?: object | null;
}

export interface VmEvent {
  id: number;
  time: string;
  /** A later daemon may have more kinds. */
  kind: string;
  message: string | null;
  actor?: string;
  name?: string;
  durationMs?: number;
  percent?: number;
  snapshotId?: string;
  snapshotExists?: boolean;
  forkId?: string;
  parentId?: string;
  commandId?: string;
  command?: string;
  user?: string;
  mode?: string;
  exitCode?: number;
  timedOut?: boolean;
}

export type Item = Vm | Snapshot;

export interface Usage {
  id: string;
  storedBytes: number;
  uniqueBytes: number;
  residentBytes: number | null;
}

export interface Status {
  version: string;
  emulated: boolean;
  dataBytes: number;
}

export const isVm = (item: Item): item is Vm => "state" in item;

export const isVmId = (id: string): boolean => id.startsWith("vm-");

export const titleOf = (item: Item): string => item.name ?? item.id;

export function stateOf(item: Item): VmState | "snapshot" | "layer" {
  if (isVm(item)) return item.state;
  return item.isLayer ? "layer" : "snapshot";
}

/** Only a rollback gives a VM a folder with another name than its id. */
export const wasRolledBack = (vm: Vm): boolean => vm.vmInstanceId !== vm.id;

/** Whether the VM took this snapshot, or rests on it. */
export const isNear = (snapshot: Snapshot, vm: Vm): boolean =>
  snapshot.sourceVmId === vm.id || snapshot.id === vm.snapshotId;

export const routeOf = (id: string): string => `/v1/vms/${isVmId(id) ? "" : "snapshots/"}${encodeURIComponent(id)}`;
