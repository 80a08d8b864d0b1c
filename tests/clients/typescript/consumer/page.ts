// It is checked with none of Node's types.
import { Ramet } from "ramet";

export function read(accessToken: string): Promise<Uint8Array> {
  return new Ramet({ baseUrl: location.origin, accessToken, fetch }).vms.ref("a").fs.readFile("/a");
}
