import type { Schemas } from "../wire.js";

type Source = string | Schemas["BaseImage"] | VmBaseImage;

const FROM = /^\s*FROM\b/im;

/** A Dockerfile, put together piece by piece. */
export class VmBaseImage {
  #text = "";

  constructor(base?: Source) {
    if (base) this.appendDockerfile(textOf(base));
  }

  /** Takes an image's name, a `FROM` line, or another Dockerfile. */
  from(base: Source): this {
    return this.appendDockerfile(typeof base === "string" && !FROM.test(base) ? `FROM ${base.trim()}` : textOf(base));
  }

  /** Each is one `RUN`, and may have many lines. */
  runCommands(...commands: string[]): this {
    for (const command of commands.map((text) => text.trim()).filter(Boolean)) {
      let end = "END";
      while (command.includes(end)) end += "_";
      this.appendDockerfile(`RUN <<'${end}'\n${command}\n${end}`);
    }
    return this;
  }

  appendDockerfile(text: string): this {
    this.#text = `${this.#text}\n${text.trim()}`.trim();
    return this;
  }

  hasFromInstruction(): boolean {
    return FROM.test(this.#text);
  }

  toRaw(): Schemas["BaseImage"] {
    return { dockerfileContent: this.#text };
  }
}

/** It asks for `toRaw` and not for the class, which may be another package's. */
function textOf(source: Source): string {
  if (typeof source === "string") return source;
  return ("toRaw" in source ? source.toRaw() : source).dockerfileContent;
}
