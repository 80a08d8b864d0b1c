import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";

interface Props {
  wasRefused: boolean;
  onKey: (key: string) => void;
}

export function SignIn({ wasRefused, onKey }: Props): JSX.Element {
  const input = useRef<HTMLInputElement>(null);
  useEffect(() => input.current?.focus(), []);
  const submit = (event: Event): void => {
    event.preventDefault();
    onKey(input.current?.value.trim() ?? "");
  };
  return (
    <form class="sign-in card" onSubmit={submit}>
      <h1>
        <img src="icon.svg" alt="" /> Ramet
      </h1>
      <p>
        Open the address that <code>ramet ui</code> prints, or give the <code>apiKey</code> from{" "}
        <code>ramet status --json</code>.
      </p>
      <label>
        API key
        <input ref={input} type="password" autocomplete="off" required />
      </label>
      {wasRefused && (
        <p class="error" role="alert">
          That is not this daemon's API key.
        </p>
      )}
      <button class="primary">Sign in</button>
    </form>
  );
}
