// The API key. It is kept in sessionStorage, which is the origin's own, and not in a cookie, which a
// browser would also send to the guests' ports on this host.

const NAME = "ramet.key";

/** Whether it can be sent at all: a WebSocket's subprotocol is one token of RFC 9110. */
export const isWellFormed = (key: string): boolean => /^[\w!#$%&'*+.^`|~-]{1,512}$/.test(key);

/** `ramet ui` puts one in the address, which the browser's history keeps. It stands for the key for a while. */
export const isTicket = (key: string): boolean => key.startsWith("ramet_u_");

/** Moves a key from the address to storage, and returns the one that is stored. */
export function currentKey(): string | undefined {
  const given = new URLSearchParams(location.hash.slice(1)).get("key");
  if (given !== null) {
    history.replaceState(null, "", location.pathname);
    storeKey(given);
  }
  return sessionStorage.getItem(NAME) ?? undefined;
}

export function storeKey(key: string | undefined): void {
  if (key) sessionStorage.setItem(NAME, key);
  else sessionStorage.removeItem(NAME);
}
