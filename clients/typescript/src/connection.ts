// Requests to one daemon: their URLs, credentials, idempotency keys and repeats.
import { platform } from "#platform";
import { BadRequestError } from "./errors.js";
import { errorFromReply, parseJson } from "./failures.js";
import type { Transport } from "./platform/platform.js";
import { Backoff, lost } from "./retry.js";
import type { Settings } from "./settings.js";
import { Socket } from "./socket.js";
import { type Body, type CallOptions, type Method, type Query, type Reply, type Route, USER_HEADER } from "./wire.js";

export interface Request<M extends Method, R extends Route<M>> extends CallOptions {
  /** What goes in the route's braces, in order. */
  params?: string[];
  query?: Query<M, R>;
  body?: Body<M, R>;
  /** The Linux user to act as. */
  user?: string;
  accept?: string;
}

/** These change nothing, though they are POSTs. */
const KEYLESS = /\/(await|verify|watch-files)$/;

export class Connection {
  #transport: Promise<Transport> | undefined;

  /** `isFreestyle` asks the daemon for the defaults that Freestyle's programs expect. */
  constructor(
    readonly settings: Settings,
    readonly isFreestyle: boolean,
  ) {}

  call<M extends Method, R extends Route<M>>(method: M, route: R, request: Request<M, R> = {}): Promise<Reply<M, R>> {
    return this.send(method, route, request, async (reply) => parseJson<Reply<M, R>>(await readText(reply)));
  }

  /** Makes a request until `read` has made something of a reply. Every try has the same key. */
  async send<M extends Method, R extends Route<M>, T>(
    method: M,
    route: R,
    { params, query, body, user, accept, signal }: Request<M, R>,
    read: (reply: Response) => Promise<T>,
  ): Promise<T> {
    const headers: Record<string, string> = {};
    if (method !== "get" && !KEYLESS.test(route)) headers["Idempotency-Key"] = randomKey();
    if (body !== undefined) headers["Content-Type"] = "application/json";
    if (user !== undefined) headers[USER_HEADER] = user;
    if (accept !== undefined) headers["Accept"] = accept;
    const path = fill(route, params, query);
    const init = { method: method.toUpperCase(), headers, body: JSON.stringify(body), signal };
    const backoff = new Backoff(this.settings, signal);
    for (;;) {
      try {
        const reply = await this.fetch(path, init);
        if (!reply.ok) throw errorFromReply(reply.status, await readText(reply));
        return await read(reply);
      } catch (error) {
        await backoff.after(error);
      }
    }
  }

  /** One request with the client's credential, whatever its reply. */
  async fetch(path: string, init: RequestInit = {}): Promise<Response> {
    const { baseUrl, socketPath, fetch } = await this.#connect();
    const url = path.startsWith(`${baseUrl}/`) ? path : baseUrl + path;
    if (!url.startsWith(`${baseUrl}/`)) throw new BadRequestError("a route starts with a slash");
    const headers = new Headers(init.headers);
    if (this.settings.secret) headers.set("Authorization", `Bearer ${this.settings.secret}`);
    if (this.isFreestyle) headers.set("X-Freestyle-SDK", "ramet");
    const request = this.settings.fetch ?? fetch;
    try {
      return await request(url, { ...init, headers: Object.fromEntries(headers) });
    } catch (cause) {
      init.signal?.throwIfAborted();
      // The local daemon may have to be started again.
      if (!this.settings.baseUrl) this.#transport = undefined;
      throw lost(`no answer from the daemon at ${socketPath ?? baseUrl}`, cause);
    }
  }

  async socket(route: Route<"get">, params: string[], query: object, signal?: AbortSignal): Promise<Socket> {
    return new Socket(await this.#connect(), fill(route, params, query), this.settings.secret, signal);
  }

  #connect(): Promise<Transport> {
    return (this.#transport ??= this.#find().catch((error: unknown) => {
      this.#transport = undefined;
      throw error;
    }));
  }

  async #find(): Promise<Transport> {
    const { baseUrl, caFile, fetch } = this.settings;
    if (baseUrl) return platform.transport({ baseUrl }, caFile);
    if (fetch) throw new BadRequestError("a client with its own fetch needs a baseUrl");
    return platform.transport(await platform.localDaemon(), undefined);
  }
}

function fill(route: string, params: string[] = [], query: object = {}): string {
  let next = 0;
  const path = route.replace(/\{(\w+)\}/g, (_, name: string) => escape(name, params[next++]));
  const pairs = Object.entries(query).flatMap(([name, values]: [string, unknown]) =>
    [values ?? []].flat().map((value) => `${encodeURIComponent(name)}=${encodeURIComponent(String(value))}`),
  );
  return pairs.length > 0 ? `${path}?${pairs.join("&")}` : path;
}

function escape(name: string, text: unknown): string {
  // A URL's parser takes dots for steps however they are escaped, which would lead to another route.
  if (typeof text !== "string" || ["", ".", ".."].includes(text)) {
    throw new BadRequestError(`${JSON.stringify(text)} is not a valid ${name}`);
  }
  // Spelled plainly, it would lead to /v1/vms/snapshots.
  return text === "snapshots" ? "%73napshots" : encodeURIComponent(text);
}

/** `randomUUID` is missing in a page that is not served over HTTPS. */
function randomKey(): string {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function readText(reply: Response): Promise<string> {
  return reply.text().catch((cause: unknown) => {
    throw lost("the daemon's reply was cut short", cause);
  });
}

/** The values of a reply that is lines of JSON. Leaving early ends the request. */
export async function* readLines<T>(reply: Response, signal?: AbortSignal): AsyncGenerator<T, void> {
  const reader = reply.body?.getReader();
  if (!reader) return;
  const decoder = new TextDecoder();
  let rest = "";
  try {
    for (;;) {
      const { done, value } = await reader.read().catch((cause: unknown) => {
        signal?.throwIfAborted();
        throw lost("the daemon's reply was cut short", cause);
      });
      if (done) return;
      const lines = (rest + decoder.decode(value, { stream: true })).split("\n");
      rest = lines.pop() ?? "";
      for (const line of lines) if (line.trim()) yield parseJson<T>(line);
    }
  } finally {
    await reader.cancel().catch(() => {});
  }
}
