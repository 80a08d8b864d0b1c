import { platform } from "#platform";
import type { Ramet } from "./client.js";
import { type CreateVmOptions, prepare } from "./spec/prepare.js";
import type { VmSpec } from "./spec/spec.js";
import type { Schemas } from "./wire.js";

export type { Bytes } from "./bytes.js";
export { Freestyle, Ramet, freestyle, ramet } from "./client.js";
export * from "./errors.js";
export { Errors } from "./failures.js";
export type { components, paths } from "./generated/api.js";
export { Identity } from "./identities.js";
export type { RametOptions, RametOptions as FreestyleOptions } from "./settings.js";
export { VmBaseImage } from "./spec/base-image.js";
export { VmWith, VmWith as VmBuilder, VmWith as VmService, VmWithInstance, type VmWithLike } from "./spec/builder.js";
export type { SpecOptions, SystemdServiceInput } from "./spec/options.js";
export { type RunCodeOptions, type RunCodeResult, Runtime, VmNodeJs, VmPython } from "./spec/runtimes.js";
export { VmSpec, VmTemplate, type VmWaitForConfig } from "./spec/spec.js";
export { Command, type ExecOptions, type Exit, type FollowOptions, type Output } from "./vm/commands.js";
export { FileSystem, type Watch } from "./vm/files.js";
export { type PtyOptions, PtySession } from "./vm/pty.js";
export { Systemd, SystemdService } from "./vm/systemd.js";
export { type Fork, type Forks, Vm } from "./vm/vm.js";
export type { CreateVmOptions, Schemas };
export type BackgroundRequestLogger = NonNullable<CreateVmOptions["logger"]>;
export type DockerCredentials = Schemas["DockerCredentials"];

/** The files under a local directory, less `node_modules`. It needs Node. */
export function readFiles(directory: string): Promise<{ path: string; content: string; encoding: "base64" }[]> {
  return platform.readFiles(directory);
}

/** The request that a create would make. The client is there because Freestyle's function takes one. */
export async function debugCreateRequests(
  _client: Ramet,
  options: VmSpec | CreateVmOptions = {},
): Promise<{ path: "/v1/vms"; body: Schemas["Spec"] }[]> {
  return [{ path: "/v1/vms", body: JSON.parse(JSON.stringify((await prepare(options)).body)) as Schemas["Spec"] }];
}
