// A WebSocket that is read one message at a time.
import { errorFromJSON, errorFromReply, parseJson } from "./failures.js";
import type { RawSocket, Transport } from "./platform/platform.js";
import { lost } from "./retry.js";
import type { Schemas } from "./wire.js";

const PAUSE_BYTES = 1 << 20;
/** A browser cannot stop reading. Past this it hangs up, and its reader attaches again. */
const MAX_UNREAD_BYTES = 64 << 20;

/** The daemon's text messages, which the API's description gives only in words. */
export type SocketEvent =
  | { type: "started"; droppedBytes: number }
  | { type: "sessionInfo"; sessionId: string; commandId: string; droppedBytes: number }
  | { type: "exited"; exitCode: number; timedOut?: boolean };

export class Socket {
  readonly #raw: RawSocket;
  readonly #unread: (string | Uint8Array)[] = [];
  readonly #signal: AbortSignal | undefined;
  #unreadBytes = 0;
  #end: Error | undefined;
  #wake = (): void => {};

  constructor(transport: Transport, path: string, secret: string | undefined, signal?: AbortSignal) {
    signal?.throwIfAborted();
    const cut = `lost the connection to the daemon at ${transport.socketPath ?? transport.baseUrl}`;
    this.#signal = signal;
    this.#raw = transport.openSocket(transport.baseUrl + path, secret, {
      message: (data) => this.#receive(data),
      refused: (status, body) => this.#finish(errorFromReply(status, body)),
      closed: (cause) => this.#finish(lost(cut, cause)),
    });
    signal?.addEventListener("abort", this.close);
  }

  /** Throws the daemon's error, or why the socket has ended. */
  async next(): Promise<SocketEvent | Uint8Array> {
    for (;;) {
      this.#signal?.throwIfAborted();
      const message = this.#unread.shift();
      if (message !== undefined) {
        this.#unreadBytes -= message.length;
        if (this.#unread.length === 0 && !this.#end) this.#raw.setPaused?.(false);
        if (typeof message !== "string") return message;
        const event = parseJson<SocketEvent | ({ type: "error" } & Schemas["Failure"])>(message);
        if (event.type === "error") throw errorFromJSON(event);
        return event;
      }
      if (this.#end) throw this.#end;
      await new Promise<void>((wake) => (this.#wake = wake));
    }
  }

  send(data: string | Uint8Array): void {
    if (!this.#end) this.#raw.send(data);
  }

  readonly close = (): void => this.#finish(lost("the connection was closed"));

  #receive(data: string | Uint8Array): void {
    if (this.#end) return;
    this.#unread.push(data);
    this.#unreadBytes += data.length;
    if (this.#unreadBytes > PAUSE_BYTES) this.#raw.setPaused?.(true);
    if (this.#unreadBytes > MAX_UNREAD_BYTES) this.#finish(lost("the output was read too slowly"));
    this.#wake();
  }

  #finish(why: Error): void {
    if (this.#end) return;
    this.#end = why;
    this.#signal?.removeEventListener("abort", this.close);
    this.#raw.close();
    this.#wake();
  }
}

/** A place in a command's output, which each new attachment replays from some earlier place. */
export class Position {
  #arriving = 0;

  constructor(public seen: number) {}

  /** Begins an attachment, and returns how many bytes that were not seen are gone. */
  restart(droppedBytes: number): number {
    const missed = Math.max(0, droppedBytes - this.seen);
    this.#arriving = droppedBytes;
    this.seen += missed;
    return missed;
  }

  /** The part of the next bytes that is new. */
  take(data: Uint8Array): Uint8Array {
    const fresh = data.subarray(Math.min(this.seen - this.#arriving, data.length));
    this.#arriving += data.length;
    this.seen += fresh.length;
    return fresh;
  }
}
