// The runtimes that the daemon installs, as builders.
import type { ExecOptions } from "../vm/commands.js";
import type { Schemas } from "../wire.js";
import { VmWith, VmWithInstance } from "./builder.js";
import type { VmSpec } from "./spec.js";

export type RunCodeOptions = Omit<ExecOptions, "command" | "encoding"> & { code: string; argv?: string[] };
export type RunCodeResult<Result> = Schemas["ExecResult"] & {
  /** The last line of the output, if that is JSON. */
  result: Result | undefined;
};

interface Programs {
  run(code: string): string[];
  install: string[];
}

export class Runtime extends VmWithInstance {
  constructor(private readonly programs: Programs) {
    super();
  }

  /** Runs a program's text, of up to about 1 MiB. No shell reads it. */
  async runCode<Result = unknown>(given: string | RunCodeOptions): Promise<RunCodeResult<Result>> {
    const { code, argv = [], ...options }: RunCodeOptions = typeof given === "string" ? { code: given } : given;
    const ran = await this.vm.exec([...this.programs.run(code), ...argv], options);
    try {
      return { ...ran, result: JSON.parse(ran.stdout.trimEnd().split("\n").pop() ?? "") as Result };
    } catch {
      return { ...ran, result: undefined };
    }
  }

  /** Installs packages with npm, in the working directory, or with pip, for the whole VM. */
  install(packages: string[], options?: Omit<ExecOptions, "command">): Promise<Schemas["ExecResult"]> {
    return this.vm.exec([...this.programs.install, "--", ...packages], options);
  }
}

/** Node.js and npm, from the image's apt. */
export class VmNodeJs extends VmWith<Runtime, Record<never, never>, "node"> {
  override readonly defaultField = "node";

  override configureSpec(spec: VmSpec): VmSpec {
    return spec.set({ runtimes: ["node"] });
  }

  createInstance(): Runtime {
    return new Runtime({ run: (code) => ["node", `--eval=${code}`, "--"], install: ["npm", "install"] });
  }
}

/** Python, pip and venv, from the image's apt. */
export class VmPython extends VmWith<Runtime, Record<never, never>, "python"> {
  override readonly defaultField = "python";

  override configureSpec(spec: VmSpec): VmSpec {
    return spec.set({ runtimes: ["python"] });
  }

  createInstance(): Runtime {
    const install = ["python3", "-m", "pip", "install", "--break-system-packages"];
    return new Runtime({ run: (code) => ["python3", "-c", code], install });
  }
}
