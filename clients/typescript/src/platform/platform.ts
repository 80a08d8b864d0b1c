// What differs between Node and a browser.

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;

/** Where the daemon is. With `socketPath`, the URL's host means nothing. */
export interface Endpoint {
  baseUrl: string;
  socketPath?: string;
}

export interface SocketEvents {
  message(data: string | Uint8Array): void;
  /** The daemon answered the handshake with an error. */
  refused(status: number, body: string): void;
  closed(cause?: unknown): void;
}

export interface RawSocket {
  send(data: string | Uint8Array): void;
  close(): void;
  /** Stops or resumes reading, where that can be done. */
  setPaused?(isPaused: boolean): void;
}

export interface Transport extends Endpoint {
  fetch: Fetch;
  openSocket(url: string, secret: string | undefined, events: SocketEvents): RawSocket;
}

export interface Platform {
  variable(name: string): string | undefined;
  /** Finds the daemon of this user on this host, and starts it if none runs. */
  localDaemon(): Promise<Endpoint>;
  transport(endpoint: Endpoint, caFile: string | undefined): Transport;
  readFiles(directory: string): Promise<{ path: string; content: string; encoding: "base64" }[]>;
}
