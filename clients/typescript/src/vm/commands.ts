// Commands that run in the background. One belongs to its guest, and outlives this process.
import { textDecoder } from "../bytes.js";
import { BadRequestError, VmGoneError } from "../errors.js";
import { checkCount, refuseOthers } from "../failures.js";
import { Backoff } from "../retry.js";
import { Position, type Socket } from "../socket.js";
import type { CallOptions, Query, Schemas } from "../wire.js";
import type { Target } from "./target.js";

/** A shell command, or a program and its arguments. */
export type Program = Schemas["Program"];
export type ExecOptions = Schemas["ExecAwait"] & CallOptions;
export type StartOptions = Omit<Schemas["StartCommand"], "stdin"> & CallOptions;

export interface Output {
  stream: "stdout" | "stderr";
  data: Uint8Array;
  /** `data` as UTF-8. A character that is cut in two comes whole with the next piece. */
  text: string;
  /** The count of bytes so far, of both streams. Give it as `from` to go on from here. */
  position: number;
  /** How many bytes just before these the guest no longer had. */
  missedBytes: number;
}

export interface Exit {
  exitCode: number;
  timedOut: boolean;
}

export interface FollowOptions extends CallOptions {
  /** Default: where this handle's last `follow` left off. */
  from?: number;
  /** Resume the VM if it is suspended meanwhile, in place of throwing `VmGoneError`. */
  wake?: boolean;
}

const SIGNALS = { SIGHUP: 1, SIGINT: 2, SIGQUIT: 3, SIGKILL: 9, SIGUSR1: 10, SIGUSR2: 12, SIGTERM: 15 };
const STDERR = 2;

export function withCommand<T extends { command: Program }>(given: Program | T, options?: Omit<T, "command">): T {
  return { ...options, ...(typeof given === "string" || Array.isArray(given) ? { command: given } : given) } as T;
}

export class Commands {
  readonly #target: Target;

  constructor(target: Target) {
    this.#target = target;
  }

  /** Returns once the command runs. */
  async start(command: Program | StartOptions, options?: Omit<StartOptions, "command">): Promise<Command> {
    const { signal, ...body } = withCommand(command, options);
    refuseOthers("a background command", { stdin: (body as Schemas["StartCommand"]).stdin });
    return this.ref((await this.#target.call("post", "/v1/vms/{id}/commands", { body, signal })).id);
  }

  /** A handle, made with no request. A fork has its parent's commands under the same ids. */
  ref(id: string): Command {
    return new Command(this.#target, id);
  }

  /** Those that run, and the last 64 that ended. */
  async list(): Promise<Schemas["Command"][]> {
    return (await this.#target.call("get", "/v1/vms/{id}/commands")).commands;
  }
}

export class Command {
  readonly #target: Target;
  #decoders = { stdout: textDecoder(), stderr: textDecoder() };
  #seen = 0;

  constructor(
    target: Target,
    readonly id: string,
  ) {
    this.#target = target;
  }

  /** The output until the command ends. A cut connection is made again, and nothing comes twice. */
  async *follow({ from, ...options }: FollowOptions = {}): AsyncGenerator<Output, Exit> {
    if (from !== undefined && from !== this.#seen) {
      this.#seen = checkCount("from", from);
      this.#decoders = { stdout: textDecoder(), stderr: textDecoder() };
    }
    return yield* this.#attach(new Position(this.#seen), options, (piece) => {
      this.#seen = piece.position;
      return { ...piece, text: this.#decoders[piece.stream].decode(piece.data, { stream: true }) };
    });
  }

  /** Waits for the end, and returns it with the newest 1 MiB of output. */
  async wait(options: Omit<FollowOptions, "from"> = {}): Promise<Schemas["CommandOutput"] & Exit> {
    const pieces = this.#attach(new Position(0), options, () => {});
    for (;;) {
      const next = await pieces.next();
      if (next.done) return { ...(await this.output()), ...next.value };
    }
  }

  /** The newest 1 MiB of output so far. `exitCode` is null while it runs. */
  output(query?: Query<"get", "/v1/vms/{id}/commands/{command}">): Promise<Schemas["CommandOutput"]> {
    return this.#target.call("get", "/v1/vms/{id}/commands/{command}", { params: [this.id], query });
  }

  async kill(signal: keyof typeof SIGNALS | number = "SIGTERM"): Promise<void> {
    const body = { signal: typeof signal === "number" ? signal : SIGNALS[signal] };
    if (body.signal === undefined) throw new BadRequestError(`give the number of the signal ${signal}`);
    await this.#target.call("post", "/v1/vms/{id}/commands/{command}/signal", { params: [this.id], body });
  }

  async *#attach<T>(
    position: Position,
    { wake, signal, ...others }: FollowOptions,
    present: (piece: Omit<Output, "text">) => T,
  ): AsyncGenerator<T, Exit> {
    refuseOthers("following a command", others);
    const { connection, vmId } = this.#target;
    const backoff = new Backoff(connection.settings, signal);
    let missedBytes = 0;
    for (;;) {
      let socket: Socket | undefined;
      try {
        socket = await connection.socket("/v1/vms/{id}/commands/{command}/attach", [vmId, this.id], {}, signal);
        for (;;) {
          const message = await socket.next();
          if (message instanceof Uint8Array) {
            const data = position.take(message.subarray(1));
            if (data.length === 0) continue;
            const stream = message[0] === STDERR ? "stderr" : "stdout";
            yield present({ stream, data, position: position.seen, missedBytes });
            backoff.failures = missedBytes = 0;
          } else if (message.type === "started") {
            missedBytes += position.restart(message.droppedBytes);
          } else if (message.type === "exited") {
            return { exitCode: message.exitCode, timedOut: message.timedOut ?? false };
          }
        }
      } catch (error) {
        // After a rollback or a reboot, a position would be one in some other output.
        const isSuspended = error instanceof VmGoneError && error.message.includes("was suspended");
        if (!(wake && isSuspended)) await backoff.after(error);
      } finally {
        socket?.close();
      }
    }
  }
}
