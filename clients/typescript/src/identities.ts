// Identities, their grants, and tokens.
import type { Connection } from "./connection.js";
import { UnsupportedOptionError } from "./errors.js";
import { checkCount, refuseOthers } from "./failures.js";
import type { Schemas } from "./wire.js";

/** `cursor` is the count of entries to pass over. */
type Page = { limit?: number; cursor?: string };
type NewToken = Schemas["NewToken"] & { tokenId: string };
type Granting = { vmId: string } & Schemas["SetGrant"];

const GRANT = "/identity/v1/identities/{identity}/permissions/vm/{id}";

function slice<T extends Page>({ cursor, ...query }: T): Omit<T, "cursor"> & { offset?: number } {
  return { ...query, offset: cursor ? checkCount("cursor", Number(cursor)) : undefined };
}

/** Tokens that have an identity to themselves. */
export class Tokens {
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** The secret, `token`, is shown only here. */
  async create(body: Schemas["CreateToken"]): Promise<NewToken> {
    const made = await this.#connection.call("post", "/v1/tokens", { body });
    return { ...made, tokenId: made.id };
  }

  list(): Promise<Schemas["TokenList"]> {
    return this.#connection.call("get", "/v1/tokens");
  }

  /** Also ends the token's open connections. */
  async revoke(token: string | { tokenId: string }): Promise<void> {
    const params = [typeof token === "string" ? token : token.tokenId];
    await this.#connection.call("delete", "/v1/tokens/{token}", { params });
  }
}

export class Identities {
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  async create(options: Record<string, never> = {}): Promise<{ identityId: string; identity: Identity }> {
    refuseOthers("an identity", options);
    const { id: identityId } = await this.#connection.call("post", "/identity/v1/identities");
    return { identityId, identity: this.ref({ identityId }) };
  }

  /** A handle, made with no request. */
  ref({ identityId }: { identityId: string }): Identity {
    return new Identity(this.#connection, identityId);
  }

  async list(page: Page & { includeManaged?: boolean } = {}): Promise<Schemas["IdentityList"]> {
    return this.#connection.call("get", "/identity/v1/identities", { query: slice(page) });
  }

  /** Its grants and tokens go with it. */
  delete({ identityId }: { identityId: string }): Promise<Schemas["Empty"]> {
    return this.#connection.call("delete", "/identity/v1/identities/{identity}", { params: [identityId] });
  }
}

export class Identity {
  readonly tokens: IdentityTokens;
  readonly permissions: { readonly vms: Grants };

  constructor(
    connection: Connection,
    readonly identityId: string,
  ) {
    this.tokens = new IdentityTokens(connection, identityId);
    this.permissions = Object.defineProperty({ vms: new Grants(connection, identityId) }, "git", {
      get() {
        throw new UnsupportedOptionError("permissions.git is not supported; Ramet hosts no repositories");
      },
    });
  }
}

class IdentityTokens {
  readonly #connection: Connection;
  readonly #identity: string;

  constructor(connection: Connection, identity: string) {
    this.#connection = connection;
    this.#identity = identity;
  }

  /** The secret, `token`, is shown only here. */
  async create(body: Schemas["AddToken"] = {}): Promise<NewToken> {
    const request = { params: [this.#identity], body };
    const made = await this.#connection.call("post", "/identity/v1/identities/{identity}/tokens", request);
    return { ...made, tokenId: made.id };
  }

  list(): Promise<Schemas["TokenList"]> {
    return this.#connection.call("get", "/identity/v1/identities/{identity}/tokens", { params: [this.#identity] });
  }

  revoke({ tokenId }: { tokenId: string }): Promise<Schemas["Empty"]> {
    const params = [this.#identity, tokenId];
    return this.#connection.call("delete", "/identity/v1/identities/{identity}/tokens/{token}", { params });
  }
}

/** The VMs that an identity may use. With no `allowedUsers` it may be any user, root too. */
class Grants {
  readonly #connection: Connection;
  readonly #identity: string;

  constructor(connection: Connection, identity: string) {
    this.#connection = connection;
    this.#identity = identity;
  }

  grant({ vmId, ...body }: Granting): Promise<Schemas["Grant"]> {
    return this.#connection.call("post", GRANT, { params: [this.#identity, vmId], body });
  }

  update({ vmId, ...body }: Granting): Promise<Schemas["Grant"]> {
    return this.#connection.call("put", GRANT, { params: [this.#identity, vmId], body });
  }

  get({ vmId }: { vmId: string }): Promise<Schemas["Grant"]> {
    return this.#connection.call("get", GRANT, { params: [this.#identity, vmId] });
  }

  revoke({ vmId }: { vmId: string }): Promise<Schemas["Empty"]> {
    return this.#connection.call("delete", GRANT, { params: [this.#identity, vmId] });
  }

  async list(page: Page = {}): Promise<Schemas["GrantList"]> {
    const request = { params: [this.#identity], query: slice(page) };
    return this.#connection.call("get", "/identity/v1/identities/{identity}/permissions/vm", request);
  }
}
