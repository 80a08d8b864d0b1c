import type { Schemas } from "../wire.js";
import type { Target } from "./target.js";

/** Freestyle's view of a VM's terminals: what each has printed. */
export class Terminals {
  readonly #target: Target;

  constructor(target: Target) {
    this.#target = target;
  }

  list(): Promise<Schemas["TerminalList"]> {
    return this.#target.call("get", "/v1/vms/{id}/terminals");
  }

  getLogs({ terminalId }: { terminalId: string }): Promise<Schemas["TerminalLogs"]> {
    return this.#target.call("get", "/v1/vms/{id}/terminals/{terminal}/logs", { params: [terminalId] });
  }

  getOutput({ terminalId }: { terminalId: string }): Promise<Schemas["TerminalOutput"]> {
    return this.#target.call("get", "/v1/vms/{id}/terminals/{terminal}/xterm-256color", { params: [terminalId] });
  }
}
