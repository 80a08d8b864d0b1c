import { Ramet, type Schemas } from "ramet";

export async function states(): Promise<Schemas["VmState"][]> {
  return (await new Ramet().vms.list({ state: "running" })).vms.map(({ state }) => state);
}
