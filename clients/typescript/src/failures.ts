// From what the daemon says to an error's class.
import * as errors from "./errors.js";
import { BadRequestError, ConnectionError, RametError, UnsupportedOptionError } from "./errors.js";

const QUOTED_CHARS = 200;
const byCode = new Map<unknown, typeof RametError>(Object.values(errors).map((kind) => [kind.code, kind]));

export function errorFromJSON(failure: { code: string; message: string }, status?: number): RametError {
  return new (byCode.get(failure.code) ?? RametError)(failure.message, { code: failure.code, status });
}

/** The error for a reply that is not a success. A proxy's has no code. */
export function errorFromReply(status: number, text: string): RametError {
  try {
    const { code, message } = JSON.parse(text) as Record<string, unknown>;
    if (typeof code === "string" && typeof message === "string") return errorFromJSON({ code, message }, status);
  } catch {
    // It is quoted below.
  }
  return notRamet(text, status);
}

function notRamet(text: string, status: number): RametError {
  const quoted = JSON.stringify(text.slice(0, QUOTED_CHARS));
  return new ConnectionError(`the reply is not Ramet's (status ${status}): ${quoted}`, { status });
}

export function parseJson<T>(text: string): T {
  try {
    return JSON.parse(text) as T;
  } catch {
    throw notRamet(text, 200);
  }
}

/** For the options that are left once the SDK has taken its own, where none goes to the daemon. */
export function refuseOthers(what: string, others: object): void {
  const [name] = Object.entries(others).find(([, value]) => value !== undefined) ?? [];
  if (name !== undefined) throw new UnsupportedOptionError(`${what} has no option "${name}"`);
}

export function checkCount(name: string, value: number): number {
  if (Number.isInteger(value) && value >= 0) return value;
  throw new BadRequestError(`${name} must be a whole number from 0, not ${value}`);
}

const named = {
  ...errors,
  errorFromJSON,
  FileNotFoundError: errors.NotFoundError,
  IdentityNotFoundError: errors.NotFoundError,
  SnapshotSetupFailedError: errors.BuildFailedError,
  VmAccessDeniedError: errors.ForbiddenError,
  VmDeletedError: errors.VmNotFoundError,
  VmNotRunningError: errors.WrongStateError,
  VmSetupFailedError: errors.BuildFailedError,
};

class NeverThrownError extends RametError {}

/**
 * The classes under our names and Freestyle's. It has hundreds that Ramet has no cause for, and
 * `instanceof` one of those must be false and not a TypeError.
 */
export const Errors = new Proxy(named, {
  get: (known, name): unknown =>
    Reflect.get(known, name) ?? (String(name).endsWith("Error") ? NeverThrownError : undefined),
}) as typeof named & Record<`${string}Error`, typeof RametError>;
