import { BadRequestError, UnsupportedOptionError } from "../errors.js";
import { USER_HEADER } from "../wire.js";
import type { Platform, RawSocket, SocketEvents } from "./platform.js";

function openSocket(url: string, secret: string | undefined, events: SocketEvents): RawSocket {
  // A page cannot set a WebSocket's headers, and a URL ends up in logs.
  const socket = new WebSocket(url.replace(/^http/, "ws"), secret ? ["ramet", `ramet.bearer.${secret}`] : []);
  let hasOpened = false;
  socket.binaryType = "arraybuffer";
  socket.onopen = () => (hasOpened = true);
  socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) =>
    events.message(typeof data === "string" ? data : new Uint8Array(data));
  socket.onclose = () => (hasOpened ? events.closed() : void explain(url, secret, events));
  return { send: (data) => socket.send(data), close: () => socket.close() };
}

/** A page is not told why a handshake failed, but a plain request to the same route is. */
async function explain(url: string, secret: string | undefined, events: SocketEvents): Promise<void> {
  try {
    const [headers, user] = [new Headers(), new URL(url).searchParams.get("user")];
    if (secret) headers.set("Authorization", `Bearer ${secret}`);
    // The header is checked before the handshake is missed, and the query only after.
    if (user) headers.set(USER_HEADER, user);
    const reply = await fetch(url, { headers });
    const text = await reply.text();
    if (reply.ok || text.includes("this route is a WebSocket")) events.closed();
    else events.refused(reply.status, text);
  } catch (cause) {
    events.closed(cause);
  }
}

export const platform: Platform = {
  variable: () => undefined,
  localDaemon: () => Promise.reject(new BadRequestError("in a browser, give the client a baseUrl")),
  transport(endpoint, caFile) {
    if (caFile) throw new UnsupportedOptionError("caFile needs Node; a browser has its own certificates");
    return { ...endpoint, fetch: (url, init) => fetch(url, init), openSocket };
  },
  readFiles: () => Promise.reject(new UnsupportedOptionError("readFiles needs Node")),
};
