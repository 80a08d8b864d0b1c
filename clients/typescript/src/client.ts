import { Connection } from "./connection.js";
import { UnsupportedOptionError } from "./errors.js";
import { Identities, Tokens } from "./identities.js";
import { type RametOptions, settle } from "./settings.js";
import { Vms } from "./vms.js";
import type { Schemas } from "./wire.js";

export class Ramet {
  protected static readonly isFreestyle: boolean = false;
  readonly vms: Vms;
  readonly identities: Identities;
  readonly tokens: Tokens;
  readonly #connection: Connection;

  constructor(options: RametOptions = {}) {
    this.#connection = new Connection(settle(options), new.target.isFreestyle);
    this.vms = new Vms(this.#connection);
    this.identities = new Identities(this.#connection);
    this.tokens = new Tokens(this.#connection);
  }

  status(): Promise<Schemas["DaemonStatus"]> {
    return this.#connection.call("get", "/v1/status");
  }

  /** Any route of the API, with this client's credential. It is tried once, and the reply is not checked. */
  fetch(route: string, init?: RequestInit): Promise<Response> {
    return this.#connection.fetch(route, init);
  }
}

/** The client with the defaults that a program for Freestyle expects, such as the image `debian`. */
export class Freestyle extends Ramet {
  protected static override readonly isFreestyle = true;
}

for (const name of ["git", "domains", "dns", "serverless", "cron", "whoami"]) {
  Object.defineProperty(Freestyle.prototype, name, {
    get() {
      throw new UnsupportedOptionError(`${name} is a service of Freestyle's that Ramet does not have`);
    },
  });
}

/** Reads the environment at its first use and not at the import, so that a program can set it first. */
function lazy<T extends object>(kind: new () => T): T {
  let client: T | undefined;
  return new Proxy(Object.create(kind.prototype as object) as T, {
    get(_, name) {
      client ??= new kind();
      const value: unknown = Reflect.get(client, name);
      return typeof value === "function" ? value.bind(client) : value;
    },
  });
}

export const ramet: Ramet = lazy(Ramet);
export const freestyle: Freestyle = lazy(Freestyle);
