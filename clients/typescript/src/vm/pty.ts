// Terminals that can be left and joined again.
import { toBytes } from "../bytes.js";
import { BadRequestError, WrongStateError } from "../errors.js";
import { refuseOthers } from "../failures.js";
import { Backoff } from "../retry.js";
import { Position, type Socket } from "../socket.js";
import type { Schemas } from "../wire.js";
import type { Target } from "./target.js";

export interface PtyOptions {
  cols?: number;
  rows?: number;
  /** The scrollback first, and then what follows. Nothing comes twice after a reconnection. */
  onData?: (data: Uint8Array) => void;
  onExit?: (exitCode: number) => void;
  /** Why the handle is about to close, such as a `VmGoneError` when its VM is suspended. */
  onError?: (error: unknown) => void;
  onClose?: (info: { wasClean: boolean; code: number; reason: string }) => void;
  onReconnecting?: (attempt: number, maxAttempts: number) => void;
  onReconnect?: () => void;
  /** For a cut connection. Default: as the client repeats a request. */
  reconnect?: boolean | { enabled?: boolean; maxAttempts?: number; baseDelayMs?: number; maxDelayMs?: number };
}

/** Well under the daemon's limit on a message. */
const INPUT_CHUNK_BYTES = 1 << 20;
const MAX_WAITING_BYTES = 16 << 20;
const [CLOSED_NORMALLY, CLOSED_ABNORMALLY] = [1000, 1006];

export class Pty {
  readonly #target: Target;

  constructor(target: Target) {
    this.#target = target;
  }

  /** Opens a terminal with a shell or with `exec`, or joins the running one that has this `sessionId`. */
  open({ sessionId, exec, ...options }: PtyOptions & { sessionId?: string; exec?: string } = {}): Promise<PtySession> {
    const { connection, vmId } = this.#target;
    return PtySession.connect(this.#target, options, (query) =>
      connection.socket("/v1/vms/{id}/pty", [vmId], { ...query, sessionId, exec }),
    );
  }

  /** Joins a terminal, and wakes its VM. */
  attach({ sessionId, ...options }: PtyOptions & { sessionId: string }): Promise<PtySession> {
    return PtySession.connect(this.#target, options, (query) => join(this.#target, sessionId, query));
  }

  list(): Promise<Schemas["SessionList"]> {
    return this.#target.call("get", "/v1/vms/{id}/pty/sessions");
  }

  /** Ends a terminal and its programs. */
  close({ sessionId }: { sessionId: string }): Promise<Schemas["ClosedSession"]> {
    return this.#target.call("delete", "/v1/vms/{id}/pty/sessions/{session}", { params: [sessionId] });
  }
}

function join({ connection, vmId }: Target, sessionId: string, query: object): Promise<Socket> {
  return connection.socket("/v1/vms/{id}/pty/sessions/{session}", [vmId, sessionId], query);
}

export class PtySession {
  sessionId = "";
  /** The exit status, or `undefined` after `detach`. It rejects with what `onError` is given. */
  closed: Promise<number | undefined> = Promise.resolve(undefined);
  #position = new Position(0);
  #commandId: string | undefined;
  readonly #leaving = new AbortController();
  readonly #query: { cols?: number; rows?: number; user?: string };
  /** Absent while it reconnects, when what is sent waits. */
  #socket: Socket | undefined;
  #waiting: (string | Uint8Array)[] = [];
  #waitingBytes = 0;

  private constructor(cols?: number, rows?: number, user?: string) {
    this.#query = { cols, rows, user };
  }

  static async connect(target: Target, options: PtyOptions, open: (query: object) => Promise<Socket>) {
    const {
      cols,
      rows,
      reconnect = true,
      onData,
      onExit,
      onError,
      onClose,
      onReconnecting,
      onReconnect,
      ...others
    } = options;
    refuseOthers("a terminal", others);
    const session = new PtySession(cols, rows, target.user);
    // Not repeated, since a first try may have opened a terminal.
    await session.#greet(await open(session.#query));

    const { maxRetries, retryDelayMs } = target.connection.settings;
    const wish = typeof reconnect === "boolean" ? { enabled: reconnect } : reconnect;
    const { enabled = true, maxAttempts = maxRetries, baseDelayMs = retryDelayMs, maxDelayMs } = wish;
    const limits = { maxRetries: enabled ? maxAttempts : 0, retryDelayMs: baseDelayMs, maxDelayMs };
    const backoff = new Backoff(limits, session.#leaving.signal);
    const run = async (): Promise<number | undefined> => {
      for (;;) {
        try {
          if (!session.#socket) {
            await session.#greet(await join(target, session.sessionId, session.#query));
            backoff.failures = 0;
            onReconnect?.();
          }
          return await session.#read(onData);
        } catch (error) {
          session.#hangUp();
          await backoff.after(error, () => onReconnecting?.(backoff.failures, maxAttempts));
        }
      }
    };
    session.closed = session.#finish(run(), { onExit, onError, onClose });
    // A caller that has callbacks need not await it.
    session.closed.catch(() => {});
    return session;
  }

  write(input: string | Uint8Array): void {
    const bytes = toBytes(input);
    for (let at = 0; at < bytes.length; at += INPUT_CHUNK_BYTES) this.#send(bytes.slice(at, at + INPUT_CHUNK_BYTES));
  }

  resize({ cols, rows }: { cols: number; rows: number }): void {
    this.#send(JSON.stringify({ type: "resize", cols, rows }));
    Object.assign(this.#query, { cols, rows });
  }

  /** `SIGINT` is Ctrl-C. `SIGKILL` ends the terminal's first process. */
  signal(signal: "SIGINT" | "SIGKILL"): void {
    this.#send(JSON.stringify({ type: "signal", signal }));
  }

  /** Leaves the terminal running. */
  detach(): void {
    this.#leaving.abort();
    this.#hangUp();
  }

  #send(message: string | Uint8Array): void {
    if (this.#leaving.signal.aborted)
      throw new WrongStateError(`the handle of the terminal ${this.sessionId} is closed`);
    if (this.#socket) return this.#socket.send(message);
    if (this.#waitingBytes + message.length > MAX_WAITING_BYTES) {
      throw new BadRequestError("over 16 MiB of input waits for the terminal to reconnect");
    }
    this.#waitingBytes += message.length;
    this.#waiting.push(message);
  }

  async #greet(socket: Socket): Promise<void> {
    try {
      const first = await socket.next();
      this.#leaving.signal.throwIfAborted();
      if (first instanceof Uint8Array || first.type !== "sessionInfo") {
        throw new BadRequestError("the terminal's first message is not its sessionInfo");
      }
      this.sessionId = first.sessionId;
      // A new shell under the same name counts from zero.
      if (first.commandId !== this.#commandId) this.#position = new Position(0);
      this.#commandId = first.commandId;
      this.#position.restart(first.droppedBytes);
    } catch (error) {
      socket.close();
      throw error;
    }
    this.#socket = socket;
    for (const message of this.#waiting.splice(0)) socket.send(message);
    this.#waitingBytes = 0;
  }

  async #read(onData: PtyOptions["onData"]): Promise<number | undefined> {
    while (this.#socket) {
      const message = await this.#socket.next();
      if (message instanceof Uint8Array) {
        const data = this.#position.take(message);
        if (data.length > 0) onData?.(data);
      } else if (message.type === "exited") {
        return message.exitCode;
      }
    }
    return undefined;
  }

  async #finish(running: Promise<number | undefined>, listeners: PtyOptions): Promise<number | undefined> {
    let exitCode: number | undefined;
    try {
      exitCode = await running;
    } catch (error) {
      if (!this.#leaving.signal.aborted) {
        this.detach();
        listeners.onError?.(error);
        listeners.onClose?.({ wasClean: false, code: CLOSED_ABNORMALLY, reason: String(error) });
        throw error;
      }
    }
    this.detach();
    if (exitCode !== undefined) listeners.onExit?.(exitCode);
    listeners.onClose?.({ wasClean: true, code: CLOSED_NORMALLY, reason: "" });
    return exitCode;
  }

  #hangUp(): void {
    this.#socket?.close();
    this.#socket = undefined;
  }
}
