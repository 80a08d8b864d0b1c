import "@xterm/xterm/css/xterm.css";
import "./style/base.css";
import "./style/layout.css";
import "./style/tree.css";

import { type JSX, render } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";

import { Api } from "./data/api";
import { currentKey, isTicket, isWellFormed, storeKey } from "./data/key";
import { Dashboard } from "./view/dashboard";
import { SignIn } from "./view/sign-in";
import { applyStoredTheme } from "./view/theme";

function Page(): JSX.Element {
  const [key, setKey] = useState(currentKey);
  const [wasRefused, setWasRefused] = useState(false);
  const use = (next: string | undefined, refused = false): void => {
    storeKey(next);
    setKey(next);
    setWasRefused(refused);
  };
  useEffect(() => addEventListener("hashchange", () => setKey(currentKey())), []);
  const api = useMemo(() => {
    // The refusal of an earlier key may come late.
    const refused = (): void => void (currentKey() === key && use(undefined, true));
    return key && isWellFormed(key) ? new Api(location.origin, key, refused) : undefined;
  }, [key]);
  const hasTicket = !!key && isTicket(key);
  useEffect(() => {
    if (!hasTicket) return;
    api?.get<{ apiKey: string }>("/v1/status").then(
      ({ apiKey }) => use(apiKey),
      () => use(undefined, true),
    );
  }, [api]);
  if (!api) return <SignIn wasRefused={wasRefused || !!key} onKey={use} />;
  if (hasTicket) return <></>;
  return <Dashboard key={key} api={api} onSignOut={() => use(undefined)} />;
}

applyStoredTheme();
render(<Page />, document.body.appendChild(document.createElement("div")));
