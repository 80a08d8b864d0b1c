import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";

import { type Api, messageOf } from "../data/api";
import { capitalized } from "../data/format";
import { type Answers, CREATE, type Verb } from "../data/verbs";
import { Details, type Pane } from "./details";
import { Dialog } from "./dialog";
import { Header } from "./header";
import { useFleet, useStatus, useUsage } from "./live";
import { Tree } from "./tree";

const MAX_ERRORS = 5;

interface Props {
  api: Api;
  onSignOut: () => void;
}

export function Dashboard({ api, onSignOut }: Props): JSX.Element {
  const fleet = useFleet(api);
  const { family, link } = fleet;
  const [selectedId, select] = useState<string>();
  useEffect(() => fleet.watch(selectedId), [fleet, selectedId]);
  const [pane, setPane] = useState<Pane>("Terminal");
  const [inView, setInView] = useState<string[]>([]);
  const [asked, ask] = useState<Verb>();
  const [underWay, setUnderWay] = useState<Verb[]>([]);
  const [errors, setErrors] = useState<string[]>([]);
  const selected = selectedId ? family.members.get(selectedId) : undefined;
  const usage = useUsage(api, fleet, selected && !selected.deleted ? [selected.id, ...inView] : inView);

  const report = (error: unknown): void => {
    const text = capitalized(messageOf(error));
    setErrors((all) => [...all.filter((other) => other !== text), text].slice(-MAX_ERRORS));
  };
  const run = async (verb: Verb, answers: Answers): Promise<string | undefined> => {
    setUnderWay((all) => [...all, verb]);
    try {
      return await verb.run(api, answers);
    } finally {
      setUnderWay((all) => all.filter((other) => other !== verb));
      if (verb.subject) fleet.refresh(verb.subject);
    }
  };
  const begin = (verb: Verb): void => {
    if (verb.question) ask({ ...verb });
    else run(verb, {}).catch(report);
  };

  return (
    <div class="dashboard">
      <Header family={family} status={useStatus(api, fleet)} onSignOut={onSignOut} />
      {link.state === "lost" && (
        <p class="banner" role="status">
          Trying again; what is shown may be out of date. {capitalized(link.why)}
        </p>
      )}
      <main>
        <Tree
          family={family}
          isLoaded={link.state === "live"}
          usage={usage}
          selected={selected}
          onSelect={select}
          onView={setInView}
          onCreate={() => begin(CREATE)}
        />
        {selected ? (
          <Details
            key={selected.id}
            api={api}
            family={family}
            member={selected}
            usage={usage.get(selected.id)}
            busy={underWay.filter((verb) => verb.subject === selected.id).map((verb) => verb.label)}
            pane={pane}
            onPane={setPane}
            onVerb={begin}
            onSelect={select}
          />
        ) : (
          <section class="card vacant">Select a VM or a snapshot.</section>
        )}
      </main>
      {asked?.question && (
        <Dialog
          verb={asked}
          question={asked.question}
          run={run}
          onMade={select}
          onLateError={report}
          onClose={() => ask(undefined)}
        />
      )}
      <div class="errors">
        {errors.map((text) => (
          <div key={text} class="card">
            <p class="error" role="alert">
              {text}
            </p>
            <button class="quiet" onClick={() => setErrors(errors.filter((other) => other !== text))}>
              Dismiss
            </button>
          </div>
        ))}
      </div>
    </div>
  );
}
