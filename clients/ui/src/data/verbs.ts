// What the buttons do, and what they ask first.

import type { Api } from "./api";
import { time } from "./format";
import { type Item, isNear, isVm, routeOf, type Snapshot, titleOf, type Vm } from "./model";

const MAX_FORK_COUNT = 256;

export interface Field {
  name: string;
  label: string;
  placeholder?: string;
  value?: string;
  /** Makes it a whole number from 1 to this. */
  max?: number;
  required?: boolean;
  /** Makes it a choice. */
  options?: { value: string; label: string }[];
}

/** The fields that were filled in. */
export type Answers = Partial<Record<string, string | number>>;

export interface Question {
  title: string;
  text: string;
  fields?: Field[];
}

export interface Verb {
  label: string;
  /** The id of what it acts on. */
  subject?: string;
  disabled?: boolean;
  destroys?: boolean;
  question?: Question | undefined;
  /** Returns the id of what it made, if the page should turn to that. */
  run: (api: Api, answers: Answers) => Promise<string | undefined>;
}

const NAME: Field = { name: "name", label: "Name", placeholder: "optional" };
const COUNT: Field = { name: "count", label: "Forks", value: "1", max: MAX_FORK_COUNT, required: true };

export const CREATE: Verb = {
  label: "Create",
  question: {
    title: "New VM",
    text: "The image is default, debian or an OCI reference. The first use of a new one can take minutes.",
    fields: [
      NAME,
      { name: "image", label: "Image", placeholder: "default" },
      { name: "cpus", label: "vCPUs", placeholder: "default", max: 32 },
      { name: "memory", label: "Memory", placeholder: "such as 512M" },
      { name: "disk", label: "Disk", placeholder: "such as 8G" },
    ],
  },
  run: async (api, answers) => (await api.post<Vm>("/v1/vms", answers)).id,
};

/** `snapshots` are offered for a rollback, the likeliest first. */
export function verbsOf(item: Item, snapshots: Snapshot[]): Verb[] {
  const remove: Verb = {
    label: "Delete",
    destroys: true,
    question: {
      title: `Delete ${titleOf(item)}?`,
      text: isVm(item)
        ? "Its memory and disk are lost. Its forks and snapshots stay."
        : "Nothing can be made from it or rolled back to it again. The VMs that were made from it go on.",
    },
    run: (api) => api.delete(routeOf(item.id)).then(() => undefined),
  };
  const own = isVm(item) ? vmVerbs(item, snapshots) : [createFrom(item)];
  return [...own, remove].map((verb) => ({ ...verb, subject: item.id }));
}

export function forkFrom(vm: Vm, checkpoint: string): Verb {
  return {
    label: "Fork",
    subject: vm.id,
    question: {
      title: `Fork ${titleOf(vm)} from ${checkpoint}`,
      text: "Each fork runs on from that moment. The VM itself stays as it is.",
      fields: [COUNT],
    },
    run: (api, answers) => fork(api, vm, { ...answers, from: checkpoint }),
  };
}

async function fork(api: Api, vm: Vm, request: Answers): Promise<string | undefined> {
  return (await api.post<{ forks: Vm[] }>(`${routeOf(vm.id)}/fork`, request)).forks[0]?.id;
}

function createFrom(snapshot: Snapshot): Verb {
  const text = snapshot.hasMemory
    ? "It goes on from where the snapshot was taken."
    : "It boots from the snapshot's disk.";
  return {
    label: "Create VM",
    question: { title: `New VM from ${titleOf(snapshot)}`, text, fields: [NAME] },
    run: async (api, answers) => (await api.post<Vm>("/v1/vms", { ...answers, snapshotId: snapshot.id })).id,
  };
}

function vmVerbs(vm: Vm, snapshots: Snapshot[]): Verb[] {
  const [title, route] = [titleOf(vm), routeOf(vm.id)];
  const post =
    (verb: string): Verb["run"] =>
    (api, answers) =>
      api.post(`${route}/${verb}`, answers).then(() => undefined);
  const deletedAt = vm.persistence.type === "ephemeral" && (vm.persistence.deleteEvent ?? "OnSuspend");
  const ephemeral = "It is ephemeral, so this deletes it.";
  const options = snapshots.map((snapshot) => ({
    value: snapshot.id,
    label: `${titleOf(snapshot)}, ${time(snapshot.createdAt)}`,
  }));
  const likeliest = snapshots.find((snapshot) => isNear(snapshot, vm));
  return [
    { label: "Start", disabled: vm.state === "running", run: post("start") },
    {
      label: "Suspend",
      disabled: vm.state !== "running",
      destroys: deletedAt === "OnSuspend",
      question: deletedAt === "OnSuspend" ? { title: `Suspend ${title}?`, text: ephemeral } : undefined,
      run: post("suspend"),
    },
    {
      label: "Fork",
      question: {
        title: `Fork ${title}`,
        text: "Each fork runs on from this moment, with a copy of the memory and the disk.",
        fields: [COUNT],
      },
      run: (api, answers) => fork(api, vm, answers),
    },
    {
      label: "Snapshot",
      question: { title: `Snapshot ${title}`, text: "Its memory and disk are saved as they are now.", fields: [NAME] },
      run: post("snapshot"),
    },
    {
      label: "Roll back",
      disabled: snapshots.length === 0,
      destroys: true,
      question: {
        title: `Roll ${title} back?`,
        text: "The snapshot's memory and disk take the place of its own, which are kept as a checkpoint in its history.",
        fields: [{ name: "snapshotId", label: "Snapshot", value: likeliest?.id, required: true, options }],
      },
      run: post("rollback"),
    },
    {
      label: "Stop",
      disabled: vm.state === "stopped",
      destroys: true,
      question: {
        title: `Stop ${title}?`,
        text: deletedAt === "OnStop" ? ephemeral : "The guest shuts down, which ends its processes. Its disk is kept.",
      },
      run: post("stop"),
    },
    {
      label: "Kill",
      disabled: vm.state === "stopped",
      destroys: true,
      question: {
        title: `Kill ${title}?`,
        text:
          deletedAt === "OnStop"
            ? ephemeral
            : "Its power is cut: its memory, and writes that have not reached its disk, are lost.",
      },
      run: post("kill"),
    },
  ];
}
