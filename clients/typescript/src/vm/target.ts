import type { Connection, Request } from "../connection.js";
import type { Method, Reply, Route } from "../wire.js";

/** A VM, and the Linux user as whom its routes are called. */
export class Target {
  constructor(
    readonly connection: Connection,
    readonly vmId: string,
    readonly user?: string,
  ) {}

  /** A route inside the guest. `params` are those after the VM's id. */
  call<M extends Method, R extends Route<M>>(method: M, route: R, request: Request<M, R> = {}): Promise<Reply<M, R>> {
    const params = [this.vmId, ...(request.params ?? [])];
    return this.connection.call(method, route, { ...request, params, user: this.user });
  }
}
