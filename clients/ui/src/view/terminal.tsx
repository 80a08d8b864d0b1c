// A terminal wakes its VM, so only its button ever opens one.

import type { JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { type Api, messageOf } from "../data/api";
import { capitalized } from "../data/format";
import { routeOf, type Vm } from "../data/model";
import { Shell } from "../data/shell";

const OPEN = { running: "Open terminal", suspended: "Wake and open terminal", stopped: "Start and open terminal" };

interface Stage {
  name: "closed" | "opening" | "open";
  text: string;
}

export function TerminalPane({ api, vm, isHidden }: { api: Api; vm: Vm; isHidden: boolean }): JSX.Element {
  const screen = useRef<HTMLDivElement>(null);
  const button = useRef<HTMLButtonElement>(null);
  const shell = useRef<Shell>();
  const [stage, setStage] = useState<Stage>({ name: "closed", text: "" });
  const leave = (): void => {
    shell.current?.leave();
    shell.current = undefined;
  };
  useLayoutEffect(() => leave, []);

  const close = (why: string): void => setStage({ name: "closed", text: capitalized(why) });
  const open = async (): Promise<void> => {
    setStage({ name: "opening", text: "Connecting…" });
    if (vm.state !== "running") await api.post(`${routeOf(vm.id)}/start`);
    // The user may have turned to another VM meanwhile.
    if (!screen.current) return;
    leave();
    shell.current = new Shell(api, vm.id, screen.current, {
      joined: () => setStage({ name: "open", text: "Ctrl+] moves the keyboard out." }),
      ended: close,
      escaped: () => button.current?.focus(),
    });
  };
  const press = (): void => {
    if (stage.name === "closed") {
      open().catch((error: unknown) => close(messageOf(error)));
    } else if (shell.current) {
      leave();
      close("The shell goes on in the guest.");
    }
  };
  return (
    <section class={`console card ${stage.name}`} aria-label="Terminal" hidden={isHidden}>
      <div class="toolbar">
        <p role="status">{stage.text}</p>
        <button ref={button} aria-busy={stage.name === "opening"} onClick={press}>
          {stage.name === "closed" ? OPEN[vm.state] : "Leave"}
        </button>
      </div>
      <div ref={screen} class="screen" />
    </section>
  );
}
