import type { SystemdServiceInput } from "../spec/options.js";
import type { Query, Schemas } from "../wire.js";
import type { Target } from "./target.js";

type Named = { serviceId: string };
export type LogOptions = Query<"get", "/v1/vms/{id}/systemd/services/{service}/logs">;

/** A service that fails to start or stop is no error: check `success` in the reply. */
export class Systemd {
  readonly #target: Target;

  constructor(target: Target) {
    this.#target = target;
  }

  list(): Promise<Schemas["ServiceList"]> {
    return this.#target.call("get", "/v1/vms/{id}/systemd/services");
  }

  /** Installs a service and starts it. */
  create(service: Omit<SystemdServiceInput, "bash">): Promise<Schemas["AddedService"]> {
    return this.#target.call("post", "/v1/vms/{id}/systemd/services", { body: service as Schemas["Service"] });
  }

  delete({ serviceId }: Named): Promise<Schemas["DeletedService"]> {
    return this.#target.call("delete", "/v1/vms/{id}/systemd/services/{service}", { params: [serviceId] });
  }

  getStatus({ serviceId }: Named): Promise<Schemas["ServiceStatus"]> {
    return this.#target.call("get", "/v1/vms/{id}/systemd/services/{service}/status", { params: [serviceId] });
  }

  getLogs({ serviceId, ...query }: Named & LogOptions): Promise<Schemas["ServiceLogs"]> {
    return this.#target.call("get", "/v1/vms/{id}/systemd/services/{service}/logs", { params: [serviceId], query });
  }

  start(body: Schemas["ServiceIds"]): Promise<Schemas["ServiceResults"]> {
    return this.#target.call("post", "/v1/vms/{id}/systemd/start", { body });
  }

  stop(body: Schemas["ServiceIds"]): Promise<Schemas["ServiceResults"]> {
    return this.#target.call("post", "/v1/vms/{id}/systemd/stop", { body });
  }

  restart(body: Schemas["ServiceIds"]): Promise<Schemas["ServiceResults"]> {
    return this.#target.call("post", "/v1/vms/{id}/systemd/restart", { body });
  }

  service(serviceId: string): SystemdService {
    return new SystemdService(this, serviceId);
  }
}

export class SystemdService {
  constructor(
    private readonly systemd: Systemd,
    readonly serviceId: string,
  ) {}

  status(): Promise<Schemas["ServiceStatus"]> {
    return this.systemd.getStatus({ serviceId: this.serviceId });
  }

  logs(options?: LogOptions): Promise<Schemas["ServiceLogs"]> {
    return this.systemd.getLogs({ ...options, serviceId: this.serviceId });
  }

  start(): Promise<Schemas["ServiceResults"]> {
    return this.systemd.start({ services: [{ id: this.serviceId }] });
  }

  stop(): Promise<Schemas["ServiceResults"]> {
    return this.systemd.stop({ services: [{ id: this.serviceId }] });
  }

  restart(): Promise<Schemas["ServiceResults"]> {
    return this.systemd.restart({ services: [{ id: this.serviceId }] });
  }

  delete(): Promise<Schemas["DeletedService"]> {
    return this.systemd.delete({ serviceId: this.serviceId });
  }
}
