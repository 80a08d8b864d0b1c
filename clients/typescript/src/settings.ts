// A client's options, filled in from the environment.
import { platform } from "#platform";
import { BadRequestError, UnauthorizedError } from "./errors.js";
import { checkCount, refuseOthers } from "./failures.js";
import type { Fetch } from "./platform/platform.js";

export interface RametOptions {
  /** Default: `RAMET_URL`, then `FREESTYLE_API_URL`, then the local daemon. */
  baseUrl?: string;
  /** Default: `RAMET_API_KEY`, or `FREESTYLE_API_KEY`. */
  apiKey?: string;
  /** A scoped token, in place of the key. */
  accessToken?: string;
  /** A file of the certificates to trust, in Node. Default: `RAMET_CA_FILE`. */
  caFile?: string;
  /** How often a request is repeated after a lost connection or a busy daemon. Default 4. */
  maxRetries?: number;
  /** The longest wait before the first repeat. It doubles, up to 10 s. Default 250. */
  retryDelayMs?: number;
  /** Makes the HTTP requests in place of the SDK's own. */
  fetch?: Fetch;
}

const TOKEN_PREFIX = "ramet_t_";

export type Settings = ReturnType<typeof settle>;

export function settle(options: RametOptions) {
  const { baseUrl, apiKey, accessToken, caFile, maxRetries = 4, retryDelayMs = 250, fetch, ...others } = options;
  refuseOthers("the client", others);
  const variable = platform.variable;
  const [ours, theirs] = [variable("RAMET_API_KEY"), variable("FREESTYLE_API_KEY")];
  // A key goes only to the URL that it was set for: the other may be a hosted product's.
  const [url, key] = baseUrl
    ? [baseUrl, ours ?? (baseUrl === variable("FREESTYLE_API_URL") ? theirs : undefined)]
    : variable("RAMET_URL") || !variable("FREESTYLE_API_URL")
      ? [variable("RAMET_URL"), ours]
      : [variable("FREESTYLE_API_URL"), theirs];
  const secret = accessToken ?? apiKey ?? key;
  if (secret !== undefined && !/^[\x21-\x7e]+$/.test(secret)) {
    throw new BadRequestError("the API key or token is empty, or holds a character that none has");
  }
  // The API key in its place would give a caller that is meant to be confined every right.
  if (url === undefined && accessToken !== undefined && !accessToken.startsWith(TOKEN_PREFIX)) {
    throw new UnauthorizedError(`accessToken is not a token of Ramet's, which starts with ${TOKEN_PREFIX}`);
  }
  return {
    baseUrl: url === undefined ? undefined : checkUrl(url),
    secret,
    caFile: caFile ?? variable("RAMET_CA_FILE"),
    maxRetries: checkCount("maxRetries", maxRetries),
    retryDelayMs: checkCount("retryDelayMs", retryDelayMs),
    fetch,
  };
}

function checkUrl(text: string): string {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    // It is not quoted, since it may hold a password.
    throw new BadRequestError("the daemon's URL must be like http://HOST:PORT or https://HOST:PORT");
  }
  return url.origin + url.pathname.replace(/\/+$/, "");
}
