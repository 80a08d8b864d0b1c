/** A `Buffer` where there are those, as in Node. */
export type Bytes = typeof globalThis extends { Buffer: { alloc(size: number): infer B } } ? B : Uint8Array;

const hasBuffer = typeof Buffer === "function";
/** Few enough to be a function's arguments. */
const CHUNK_BYTES = 0x8000;

export function toBytes(data: string | Uint8Array | ArrayBuffer): Uint8Array {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  throw new TypeError("the content must be a string, a Uint8Array or an ArrayBuffer");
}

export function toBase64(bytes: Uint8Array): string {
  if (hasBuffer) return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString("base64");
  let text = "";
  for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
    text += String.fromCharCode(...bytes.subarray(at, at + CHUNK_BYTES));
  }
  return btoa(text);
}

/** The bytes that a text stands for. A browser knows only UTF-8 and base64. */
export function fromText(text: string, encoding: string): Bytes {
  if (hasBuffer) return Buffer.from(text, encoding as BufferEncoding);
  if (encoding === "base64") return Uint8Array.from(atob(text), (char) => char.charCodeAt(0)) as Bytes;
  checkIsUtf8(encoding);
  return toBytes(text) as Bytes;
}

export function toText(bytes: Uint8Array, encoding: string): string {
  if (hasBuffer) return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString(encoding as BufferEncoding);
  if (encoding === "base64") return toBase64(bytes);
  checkIsUtf8(encoding);
  return textDecoder().decode(bytes);
}

/** Keeps a byte-order mark, which is part of the data. */
export function textDecoder(): InstanceType<typeof TextDecoder> {
  return new TextDecoder("utf-8", { ignoreBOM: true });
}

function checkIsUtf8(encoding: string): void {
  if (!/^utf-?8$/i.test(encoding)) throw new TypeError(`the encoding ${encoding} needs Node`);
}
