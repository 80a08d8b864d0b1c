import type { Schemas } from "./wire.js";

/** The API's codes, and one for a daemon that could not be reached or understood. */
export type ErrorCode = Schemas["Code"] | "CONNECTION_FAILED";

export class RametError extends Error {
  static readonly code: ErrorCode | undefined = undefined;
  /** A newer daemon may send a code that this package does not know. */
  readonly code: ErrorCode | (string & {});
  /** The HTTP status, unless the error came in a stream or from the SDK itself. */
  readonly status: number | undefined;
  readonly body: { code: string; message: string };

  constructor(message: string, options: { code?: string; status?: number; cause?: unknown } = {}) {
    const code = options.code ?? new.target.code ?? "INTERNAL";
    super(`${code}: ${message}`, options.cause === undefined ? undefined : { cause: options.cause });
    this.name = new.target.name;
    this.code = code;
    this.status = options.status;
    this.body = { code, message };
  }
}

function withCode(code: ErrorCode): typeof RametError {
  return class extends RametError {
    static override readonly code = code;
  };
}

export class BadRequestError extends withCode("BAD_REQUEST") {}
export class UnsupportedOptionError extends withCode("UNSUPPORTED_OPTION") {}
export class UnauthorizedError extends withCode("UNAUTHORIZED") {}
export class ForbiddenError extends withCode("FORBIDDEN") {}
export class NotFoundError extends withCode("NOT_FOUND") {}
export class VmNotFoundError extends withCode("VM_NOT_FOUND") {}
export class SnapshotNotFoundError extends withCode("SNAPSHOT_NOT_FOUND") {}
export class EvictedError extends withCode("EVICTED") {}
export class MethodNotAllowedError extends withCode("METHOD_NOT_ALLOWED") {}
export class NameTakenError extends withCode("NAME_TAKEN") {}
export class PortInUseError extends withCode("PORT_IN_USE") {}
export class WrongStateError extends withCode("WRONG_STATE") {}
export class VmGoneError extends withCode("VM_GONE") {}
export class TooLargeError extends withCode("TOO_LARGE") {}
export class DamagedError extends withCode("DAMAGED") {}
export class GuestFailedError extends withCode("GUEST_FAILED") {}
export class BucketFailedError extends withCode("BUCKET_FAILED") {}
export class FetchFailedError extends withCode("FETCH_FAILED") {}
export class BuildFailedError extends withCode("BUILD_FAILED") {}
export class KeyConflictError extends withCode("KEY_CONFLICT") {}
export class BudgetExceededError extends withCode("BUDGET_EXCEEDED") {}
export class NoMemoryError extends withCode("NO_MEMORY") {}
export class ShuttingDownError extends withCode("SHUTTING_DOWN") {}
export class NoSpaceError extends withCode("NO_SPACE") {}
export class VmmStalledError extends withCode("VMM_STALLED") {}
export class InternalError extends withCode("INTERNAL") {}
export class ConnectionError extends withCode("CONNECTION_FAILED") {}
