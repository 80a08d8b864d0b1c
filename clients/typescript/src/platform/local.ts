// Finding the local daemon, as the `ramet` command does.
import { execFile } from "node:child_process";
import { closeSync, openSync } from "node:fs";
import { type Socket, connect } from "node:net";
import { homedir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { promisify } from "node:util";
import { ConnectionError } from "../errors.js";
import type { Endpoint } from "./platform.js";

const MAX_SOCKET_PATH_BYTES = 107;

export async function localDaemon(): Promise<Endpoint> {
  const { RAMET_HOME, XDG_DATA_HOME } = process.env;
  const home = resolve(RAMET_HOME || join(XDG_DATA_HOME || join(homedir(), ".local/share"), "ramet"));
  const socketPath = join(home, "ramet.sock");
  if (!(await isListening(socketPath))) await start(home);
  return { baseUrl: "http://localhost", socketPath };
}

async function start(home: string): Promise<void> {
  try {
    await promisify(execFile)("ramet", ["status"], { env: { ...process.env, RAMET_HOME: home, RAMET_URL: "" } });
  } catch (error) {
    const { code, stderr, message } = error as { code?: unknown; stderr?: string; message: string };
    throw new ConnectionError(
      code === "ENOENT"
        ? `no daemon runs in ${home}, and there is no ramet on PATH to start one; install Ramet, or set RAMET_URL`
        : stderr?.trim() || message,
    );
  }
}

function isListening(path: string): Promise<boolean> {
  return new Promise((answer) => {
    const socket = connectUnix(path);
    socket.once("error", () => answer(false));
    socket.once("connect", () => {
      socket.destroy();
      answer(true);
    });
  });
}

/** A path that is too long for a socket's address is reached through its open directory. */
export function connectUnix(path: string): Socket {
  if (Buffer.byteLength(path) <= MAX_SOCKET_PATH_BYTES) return connect(path);
  let directory: number;
  try {
    directory = openSync(dirname(path), "r");
  } catch {
    return connect(path);
  }
  return connect(`/proc/self/fd/${directory}/${basename(path)}`).once("close", () => closeSync(directory));
}
