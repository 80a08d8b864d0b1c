// Which failures are worth another try, and the wait before it.
import { ConnectionError, NoMemoryError, RametError, ShuttingDownError } from "./errors.js";

const MAX_DELAY_MS = 10_000;
/** A try that lasted this long was cut by some timeout on the way, and the daemon is still at work. */
const LONG_TRY_MS = 30_000;
const PASSING_STATUSES = [408, 429, 502, 503, 504];

const cuts = new WeakSet<object>();

/** The error for a connection that failed or ended early. */
export function lost(what: string, cause?: unknown): ConnectionError {
  let root = cause as { cause?: unknown; code?: unknown; message?: string } | undefined;
  while (root?.cause instanceof Error) root = root.cause;
  const reason = root?.message || root?.code;
  const isCertificate = /CERT|SELF_SIGNED|UNABLE_TO_VERIFY/.test(String(root?.code));
  const hint = isCertificate ? "; set RAMET_CA_FILE to the daemon's certificate" : "";
  const error = new ConnectionError(reason ? `${what}: ${String(reason)}${hint}` : what, { cause });
  if (!isCertificate) cuts.add(error);
  return error;
}

export function isPassing(error: unknown): boolean {
  if (error instanceof NoMemoryError || error instanceof ShuttingDownError) return true;
  return error instanceof RametError && (cuts.has(error) || PASSING_STATUSES.includes(error.status ?? 0));
}

export interface RetryLimits {
  maxRetries: number;
  retryDelayMs: number;
  maxDelayMs?: number;
}

/** Counts the failures in a row of one piece of work. */
export class Backoff {
  failures = 0;
  #began = Date.now();

  constructor(
    private readonly limits: RetryLimits,
    private readonly signal?: AbortSignal,
  ) {}

  /** Returns when it is time for the next try, or throws if there is to be none. */
  async after(error: unknown, beforeWaiting?: () => void): Promise<void> {
    const { maxRetries, retryDelayMs, maxDelayMs = MAX_DELAY_MS } = this.limits;
    this.signal?.throwIfAborted();
    if (!isPassing(error)) throw error;
    if (error instanceof ConnectionError && Date.now() - this.#began > LONG_TRY_MS) this.failures = 0;
    if (this.failures >= maxRetries) throw error;
    const longest = Math.min(retryDelayMs * 2 ** this.failures++, maxDelayMs);
    beforeWaiting?.();
    await sleep(longest * (0.5 + Math.random() / 2), this.signal);
    this.#began = Date.now();
  }
}

function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    const abort = () => {
      clearTimeout(timer);
      reject(signal?.reason);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve();
    }, ms);
    signal?.addEventListener("abort", abort, { once: true });
  });
}
