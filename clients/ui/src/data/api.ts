// Requests to the daemon that served the page.

import { createParser } from "eventsource-parser";

import { parseForDisplay } from "./text";

/** The daemon breaks a stream's silence every 15 seconds. */
const MAX_SILENCE_MS = 60_000;

export class ApiError extends Error {
  /** `status` is 0 if there was no answer. */
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export class Api {
  constructor(
    private readonly origin: string,
    private readonly key: string,
    /** Called when the daemon does not take the key. */
    private readonly onRefused: () => void,
  ) {}

  async get<T>(route: string, signal: AbortSignal | null = null): Promise<T> {
    return parseForDisplay(await (await this.send(route, { signal })).text()) as T;
  }

  async post<T>(route: string, body: object = {}): Promise<T> {
    const reply = await this.send(route, { method: "POST", body: JSON.stringify(body) });
    return parseForDisplay(await reply.text()) as T;
  }

  async delete(route: string): Promise<void> {
    await (await this.send(route, { method: "DELETE" })).text();
  }

  socket(route: string): WebSocket {
    return new WebSocket(this.origin.replace(/^http/, "ws") + route, ["ramet", `ramet.bearer.${this.key}`]);
  }

  /**
   * Reports the subject and kind of each event, or nothing where events may have been missed, as they were
   * before the stream began. Returns when the stream ends. `EventSource` could not send the key.
   */
  async follow(signal: AbortSignal, report: (subject?: string, kind?: string) => void, query = ""): Promise<void> {
    const { body } = await this.send(`/v1/events${query}`, { signal });
    if (!body) return;
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    const parser = createParser({
      onEvent: ({ data }) => {
        const { subject, kind } = JSON.parse(data) as { subject?: string; kind?: string };
        report(subject, kind);
      },
    });
    report();
    for (;;) {
      const watchdog = setTimeout(() => void reader.cancel(), MAX_SILENCE_MS);
      const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
      if (done) return;
      parser.feed(value);
    }
  }

  private async send(route: string, options: RequestInit): Promise<Response> {
    const headers = { Authorization: `Bearer ${this.key}` };
    const reply = await fetch(this.origin + route, {
      ...options,
      headers,
      credentials: "omit",
      cache: "no-store",
    }).catch(() => {
      throw new ApiError(0, "The daemon does not answer.");
    });
    if (reply.ok) return reply;
    // The page asks for nothing that the key is forbidden, so a 403 means a scoped token.
    if (reply.status === 401 || (reply.status === 403 && route === "/v1/events")) this.onRefused();
    const failure = (await reply.json().catch(() => ({}))) as { message?: string };
    throw new ApiError(reply.status, failure.message ?? `The daemon answered HTTP ${reply.status}.`);
  }
}
