// One stay in a guest's terminal: xterm.js on the `pty` WebSocket.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

import { type Api, messageOf } from "./api";
import { routeOf } from "./model";

/** Always the same, so that the page finds its shell again, in a fork too. */
const SESSION = "page";
const SCROLLBACK_LINES = 10_000;
/** A browser cannot slow a WebSocket down, so output is skipped while this much waits to be drawn. */
const MAX_PENDING_BYTES = 8 << 20;
const INPUT_CHUNK_BYTES = 32 << 10;

type Message = { type: "sessionInfo" } | { type: "exited"; exitCode: number } | { type: "error"; message: string };

export interface Listener {
  joined: () => void;
  ended: (why: string) => void;
  /** The user wants the keyboard back. */
  escaped: () => void;
}

export class Shell {
  private readonly screen = new Terminal({
    fontFamily: 'ui-monospace, "SF Mono", "Cascadia Mono", "DejaVu Sans Mono", monospace',
    fontSize: 13,
    lineHeight: 1.15,
    scrollback: SCROLLBACK_LINES,
    minimumContrastRatio: 4.5,
    theme: { background: "#101513", foreground: "#dbe4de", cursor: "#5fd39a", selectionBackground: "#2f5743" },
    // Output is only text, even where it claims to be a link.
    linkHandler: { activate: () => undefined },
  });
  private readonly watcher: ResizeObserver;
  private readonly socket: WebSocket;
  private pendingBytes = 0;
  private isSkipping = false;
  private hasEnded = false;

  /** This wakes the VM, and keeps it awake. */
  constructor(
    api: Api,
    vmId: string,
    element: HTMLElement,
    private readonly listener: Listener,
  ) {
    const { screen } = this;
    const fit = new FitAddon();
    screen.loadAddon(fit);
    screen.open(element);
    fit.fit();
    this.watcher = new ResizeObserver(() => element.clientHeight > 0 && fit.fit());
    this.watcher.observe(element);

    const route = `${routeOf(vmId)}/pty`;
    this.socket = api.socket(`${route}?sessionId=${SESSION}&cols=${screen.cols}&rows=${screen.rows}`);
    this.socket.binaryType = "arraybuffer";
    this.socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) => {
      if (typeof data === "string") this.hear(JSON.parse(data) as Message);
      else this.draw(new Uint8Array(data));
    };
    // A browser hides why a handshake was refused, so a plain request asks again.
    this.socket.onclose = () => {
      const why = api.get(`${route}/sessions`).then(() => "The terminal could not be opened.", messageOf);
      void why.then((text) => this.end(text));
    };
    this.socket.onopen = () => (this.socket.onclose = () => this.end("The connection was lost."));
    this.takeInput();
  }

  /** The shell goes on in the guest. */
  leave(): void {
    this.hangUp();
    this.watcher.disconnect();
    this.screen.dispose();
  }

  private takeInput(): void {
    const { screen } = this;
    // Scrollback holds old queries to the terminal, whose answers would be typed into the shell.
    let isInUse = false;
    for (const type of ["keydown", "paste", "input", "compositionstart", "mousedown", "wheel"]) {
      screen.element?.addEventListener(type, () => (isInUse = true), { capture: true, passive: true });
    }
    const type = (bytes: Uint8Array): void => {
      for (let start = 0; isInUse && start < bytes.length; start += INPUT_CHUNK_BYTES) {
        this.send(bytes.slice(start, start + INPUT_CHUNK_BYTES));
      }
    };
    screen.onData((text) => type(new TextEncoder().encode(text)));
    screen.onBinary((text) => type(Uint8Array.from(text, (char) => char.charCodeAt(0))));
    screen.onResize(() => this.sendSize());
    screen.attachCustomKeyEventHandler((event) => {
      const escapes = event.ctrlKey && (event.key === "]" || event.code === "BracketRight") && !event.altKey;
      if (escapes && event.type === "keydown") this.listener.escaped();
      return !escapes && !this.hasEnded;
    });
  }

  private hear(message: Message): void {
    if (message.type === "sessionInfo") {
      this.sendSize();
      this.screen.focus();
      this.listener.joined();
    } else if (message.type === "exited") {
      this.end(`The shell ended with status ${message.exitCode}.`);
    } else if (message.type === "error") {
      // The pane already says which terminal, and which VM.
      this.end(message.message.replace(/^cannot [^:]*: \S+ was /, "The VM was "));
    }
  }

  private draw(bytes: Uint8Array): void {
    const skips = this.pendingBytes > (this.isSkipping ? 0 : MAX_PENDING_BYTES);
    if (skips && !this.isSkipping) this.screen.write("\r\n\x1b[0m[output skipped: it came too fast]\r\n");
    this.isSkipping = skips;
    if (skips) return;
    this.pendingBytes += bytes.length;
    this.screen.write(bytes, () => (this.pendingBytes -= bytes.length));
  }

  private sendSize(): void {
    this.send(JSON.stringify({ type: "resize", cols: this.screen.cols, rows: this.screen.rows }));
  }

  private send(data: string | Uint8Array<ArrayBuffer>): void {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(data);
  }

  private end(why: string): void {
    if (!this.hasEnded) this.listener.ended(why);
    this.hangUp();
  }

  private hangUp(): void {
    this.hasEnded = true;
    this.socket.onopen = this.socket.onmessage = this.socket.onclose = null;
    this.socket.close();
  }
}
