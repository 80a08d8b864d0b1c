import { type Bytes, fromText, toBase64, toBytes, toText } from "../bytes.js";
import { readLines } from "../connection.js";
import { BadRequestError, NotFoundError } from "../errors.js";
import { errorFromJSON, refuseOthers } from "../failures.js";
import { lost } from "../retry.js";
import type { CallOptions, Schemas } from "../wire.js";
import type { Target } from "./target.js";

export type WriteOptions = Omit<Schemas["WriteFile"], "content" | "encoding">;
type Recursive = boolean | { recursive?: boolean };

const NOT_A_DIRECTORY = "(os error 20)";

export interface Watch extends AsyncIterable<Schemas["FileChange"]> {
  /** Ends the watch, as leaving its loop does. */
  close(): void;
}

/** A VM's files. A relative path starts where its commands do, and `~` is the user's home. */
export class FileSystem {
  readonly #target: Target;

  constructor(target: Target) {
    this.#target = target;
  }

  /** Up to 32 MiB. */
  async readFile(path: string): Promise<Bytes> {
    const file = await this.#target.call("get", "/v1/vms/{id}/files/{path}", { params: [marked(path)] });
    if ("files" in file) throw new BadRequestError(`${path} is a directory`);
    return fromText(file.content, file.encoding);
  }

  async readTextFile(path: string, encoding = "utf-8"): Promise<string> {
    return toText(await this.readFile(path), encoding);
  }

  /** Replaces the file in one step, with up to 32 MiB, and makes the directories that are missing. */
  async writeFile(path: string, content: string | Uint8Array | ArrayBuffer, options?: WriteOptions): Promise<void> {
    const body = { ...options, content: toBase64(toBytes(content)), encoding: "base64" as const };
    await this.#target.call("put", "/v1/vms/{id}/files/{path}", { params: [marked(path)], body });
  }

  async writeTextFile(path: string, text: string, options: string | WriteOptions = {}): Promise<void> {
    if (typeof options === "string") return this.writeFile(path, fromText(text, options));
    return this.writeFile(path, text, options);
  }

  async readDir(path: string): Promise<Schemas["DirectoryEntry"][]> {
    const found = await this.#target.call("get", "/v1/vms/{id}/files/{path}", { params: [marked(path)] });
    if ("files" in found) return found.files;
    throw new BadRequestError(`${path} is not a directory`);
  }

  /** A link has `isSymlink`, and otherwise the status of what it leads to, if that exists. */
  async stat(path: string): Promise<Schemas["FileStatus"]> {
    return this.#target.call("get", "/v1/vms/{id}/stat/{path}", { params: [marked(path)] });
  }

  exists(path: string): Promise<boolean> {
    return this.stat(path).then(() => true, unlessMissing);
  }

  async mkdir(path: string, recursive: Recursive = false): Promise<void> {
    const body = typeof recursive === "boolean" ? { recursive } : recursive;
    await this.#target.call("post", "/v1/vms/{id}/mkdir/{path}", { params: [marked(path)], body });
  }

  /** A path that is not there is no error. */
  async remove(path: string, recursive: Recursive = false): Promise<void> {
    const query = typeof recursive === "boolean" ? { recursive } : recursive;
    const params = [marked(path)];
    await this.#target.call("delete", "/v1/vms/{id}/files/{path}", { params, query }).catch(unlessMissing);
  }

  /** Returns once the watch is in force. It keeps the VM awake until it is closed or times out. */
  async watch(
    path?: string,
    { signal, ...options }: Omit<Schemas["WatchFiles"], "path"> & CallOptions = {},
  ): Promise<Watch> {
    const { connection, vmId, user } = this.#target;
    const closing = new AbortController();
    const body = { ...options, path: path === undefined ? path : marked(path) };
    const either = signal ? AbortSignal.any([signal, closing.signal]) : closing.signal;
    const request = { params: [vmId], user, body, signal: either };
    const reply = await connection.send("post", "/v1/vms/{id}/watch-files", request, async (head) => head);
    async function* changes(): AsyncGenerator<Schemas["FileChange"], void> {
      try {
        for await (const line of readLines<Schemas["WatchLine"]>(reply, either)) {
          if (!("message" in line)) yield line;
          else if (line.code) throw errorFromJSON({ code: line.code, message: line.message });
          else return;
        }
        throw lost("the watch was cut short");
      } catch (error) {
        if (!closing.signal.aborted) throw error;
      }
    }
    return Object.assign(changes(), { close: () => closing.abort() });
  }

  /** Freestyle's form: the working directory, from the first turn of the loop on. */
  async *watchFiles(options: object = {}): AsyncGenerator<Schemas["FileChange"], void> {
    refuseOthers("watchFiles", options);
    yield* await this.watch();
  }
}

/** Without `./`, a route's path starts at the root. */
function marked(path: string): string {
  if (typeof path !== "string" || !path) throw new BadRequestError(`${JSON.stringify(path)} is not a path`);
  return /^[/~]/.test(path) ? path : `./${path}`;
}

function unlessMissing(error: unknown): false {
  const isUnderFile = error instanceof BadRequestError && error.message.endsWith(NOT_A_DIRECTORY);
  if (error instanceof NotFoundError || isUnderFile) return false;
  throw error;
}
