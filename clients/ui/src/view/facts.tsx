import type { ComponentChildren, JSX } from "preact";

import type { Family } from "../data/family";
import { duration, size, time } from "../data/format";
import { type Amounts, type Item, isVm, type Usage, type Vm, wasRolledBack } from "../data/model";

interface Props {
  item: Item;
  family: Family;
  usage: Usage | undefined;
  onSelect: (id: string) => void;
}

export function Facts({ item, family, usage, onSelect }: Props): JSX.Element {
  const vm = isVm(item) ? item : undefined;
  const resident = vm?.state === "running" && usage?.residentBytes;
  const exit = vm?.state !== "running" && vm?.lastExit;
  const relative = (id: string | null | undefined): ComponentChildren => {
    const member = id ? family.members.get(id) : undefined;
    if (!member) return id;
    return (
      <button class="link" onClick={() => onSelect(member.id)}>
        {member.item?.name ?? member.id}
      </button>
    );
  };
  const chips = (texts: string[]): ComponentChildren =>
    texts.length > 0 &&
    texts.map((text) => (
      <bdi key={text} class="chip">
        {text}
      </bdi>
    ));
  return (
    <dl>
      <Fact name="Memory">
        {resident ? `${size(resident)} used of ${size(item.memoryBytes)}` : size(item.memoryBytes)}
      </Fact>
      <Fact name="Storage">{usage ? `${size(usage.uniqueBytes)} own of ${size(usage.storedBytes)}` : "…"}</Fact>
      <Fact name="Machine">{`${item.cpus} vCPU${item.cpus === 1 ? "" : "s"}, ${size(item.diskBytes)} disk`}</Fact>
      <Fact name="Image">{item.image}</Fact>
      <Fact name="Created">{time(item.createdAt)}</Fact>
      <Fact name="Persistence">{item.persistence.type}</Fact>
      <Fact name="Fork of">{relative(vm?.parentId)}</Fact>
      <Fact name={vm && wasRolledBack(vm) ? "Rolled back to" : "Made from"}>{relative(vm?.snapshotId)}</Fact>
      <Fact name="Snapshot of">{!isVm(item) && !item.isLayer && relative(item.sourceVmId)}</Fact>
      <Fact name="Holds">{!isVm(item) && (item.hasMemory ? "memory and disk" : "only a disk")}</Fact>
      <Fact name="Labels">{chips(Object.entries(item.labels).map(([name, value]) => `${name}=${value}`))}</Fact>
      <Fact name="Ports" isWide>
        {chips(vm?.ports.map(({ port, url, error }) => `${port}: ${error ?? url}`) ?? [])}
      </Fact>
      <Fact name="Progress" isWide>
        {vm?.progress && <Progress {...vm.progress} />}
      </Fact>
      <Fact name="Waits for">{chips(vm?.waitingFor ?? [])}</Fact>
      <Fact name={vm?.budget?.reached ? `Budget: ${vm.budget.reached} is used up` : "Budget"} isWide>
        {chips(vm?.budget ? budgetLines(vm.budget.used, vm.budget.limits) : [])}
      </Fact>
      <Fact name="Last exit" isWide>
        {exit && exit.message && `${exit.reason}: ${exit.message}`}
      </Fact>
    </dl>
  );
}

function Progress({ percent, message }: NonNullable<Vm["progress"]>): JSX.Element {
  return (
    <>
      {percent !== null && <progress max={100} value={percent} />}
      {percent !== null && ` ${percent}% `}
      <bdi>{message}</bdi>
    </>
  );
}

/** One for each limit that is set. */
function budgetLines(used: Amounts, limits: Amounts): string[] {
  const seconds = (amount: number): string => duration(1000 * amount);
  const kinds: [keyof Amounts, string, (amount: number) => string][] = [
    ["timeSeconds", "time", seconds],
    ["cpuSeconds", "cpu", seconds],
    ["commands", "commands", String],
    ["forks", "forks", String],
    ["networkBytes", "network", size],
    ["cost", "cost", (amount) => String(Number(amount.toFixed(4)))],
  ];
  return kinds
    .filter(([kind]) => limits[kind] !== null)
    .map(([kind, name, show]) => `${name} ${show(Number(used[kind]))} of ${show(Number(limits[kind]))}`);
}

function Fact({
  name,
  isWide,
  children,
}: {
  name: string;
  isWide?: boolean;
  children: ComponentChildren;
}): JSX.Element | null {
  if (!children) return null;
  return (
    <div class={isWide ? "wide" : ""}>
      <dt>{name}</dt>
      <dd>{children}</dd>
    </div>
  );
}
