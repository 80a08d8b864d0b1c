import { readFileSync } from "node:fs";
import { readFile, readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { Agent, type buildConnector, fetch } from "undici";
import WebSocket from "ws";
import { BadRequestError } from "../errors.js";
import { connectUnix, localDaemon } from "./local.js";
import type { Endpoint, Fetch, Platform, RawSocket, SocketEvents, Transport } from "./platform.js";

const MAX_REFUSAL_CHARS = 1 << 16;
/** TCP's probes then find a daemon whose host has gone, which no timeout here does. */
const KEEP_ALIVE_MS = 60_000;

function transport(endpoint: Endpoint, caFile: string | undefined): Transport {
  const { socketPath } = endpoint;
  const ca = caFile === undefined ? undefined : readCertificates(caFile);
  // Node's own fetch gives up on a reply after 300 s, and a build or a command may take hours.
  const dispatcher = new Agent({
    headersTimeout: 0,
    bodyTimeout: 0,
    connect: socketPath === undefined ? { ca } : unixConnector(socketPath),
  });
  const request = (url: string, init: object) => fetch(url, { ...init, dispatcher });
  const options = socketPath === undefined ? { ca } : { createConnection: () => connectUnix(socketPath) };
  return {
    ...endpoint,
    fetch: request as unknown as Fetch,
    openSocket(url, secret, events) {
      const headers = secret ? { Authorization: `Bearer ${secret}` } : {};
      return adapt(new WebSocket(url.replace(/^http/, "ws"), { ...options, headers }), events);
    },
  };
}

function readCertificates(path: string): Buffer {
  try {
    return readFileSync(path);
  } catch (cause) {
    throw new BadRequestError(`cannot read the certificate file ${path}: ${(cause as Error).message}`, { cause });
  }
}

function unixConnector(path: string): buildConnector.connector {
  return (_, done) => {
    const fail = (error: Error) => done(error, null);
    const socket = connectUnix(path).once("error", fail);
    socket.once("connect", () => done(null, socket.off("error", fail)));
  };
}

function adapt(socket: WebSocket, events: SocketEvents): RawSocket {
  socket.on("upgrade", (reply) => reply.socket.setKeepAlive(true, KEEP_ALIVE_MS));
  socket.on("message", (data: Buffer, isBinary) => events.message(isBinary ? data : data.toString()));
  socket.on("error", (error) => events.closed(error));
  socket.on("close", () => events.closed());
  socket.on("unexpected-response", (_, reply) => {
    let body = "";
    reply.setEncoding("utf8").on("data", (text: string) => (body = (body + text).slice(0, MAX_REFUSAL_CHARS)));
    reply.on("close", () => events.refused(reply.statusCode ?? 0, body));
  });
  return {
    send: (data) => socket.send(data),
    close() {
      // The other side's answer to a close is behind whatever is unread.
      if (socket.isPaused) socket.resume();
      socket.close();
    },
    setPaused: (isPaused) => (isPaused ? socket.pause() : socket.resume()),
  };
}

async function readFiles(root: string, under = ""): ReturnType<Platform["readFiles"]> {
  const files = [];
  for (const entry of await readdir(join(root, under), { withFileTypes: true })) {
    const path = under + entry.name;
    if (entry.isDirectory()) {
      if (entry.name !== "node_modules") files.push(...(await readFiles(root, `${path}/`)));
    } else if ((await stat(join(root, path))).isFile()) {
      files.push({ path, content: await readFile(join(root, path), "base64"), encoding: "base64" as const });
    }
  }
  return files;
}

export const platform: Platform = {
  variable: (name) => process.env[name]?.trim() || undefined,
  localDaemon,
  transport,
  readFiles,
};
