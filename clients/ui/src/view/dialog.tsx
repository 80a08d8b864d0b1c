import type { JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { messageOf } from "../data/api";
import { capitalized } from "../data/format";
import type { Answers, Field, Question, Verb } from "../data/verbs";

interface Props {
  verb: Verb;
  question: Question;
  run: (verb: Verb, answers: Answers) => Promise<string | undefined>;
  onMade: (id: string) => void;
  /** For a verb that fails after its dialog was closed. */
  onLateError: (error: unknown) => void;
  onClose: () => void;
}

export function Dialog({ verb, question, run, onMade, onLateError, onClose }: Props): JSX.Element {
  const dialog = useRef<HTMLDialogElement>(null);
  const [isBusy, setBusy] = useState(false);
  const [error, setError] = useState<string>();
  useLayoutEffect(() => dialog.current?.showModal(), []);

  const submit = async (form: HTMLFormElement): Promise<void> => {
    if (isBusy) return;
    setBusy(true);
    setError(undefined);
    try {
      const made = await run(verb, answersIn(form));
      if (made && dialog.current) onMade(made);
      dialog.current?.close();
    } catch (failure) {
      if (dialog.current) setError(capitalized(messageOf(failure)));
      else onLateError(failure);
      setBusy(false);
    }
  };
  return (
    <dialog ref={dialog} class="card" aria-labelledby="question" onClose={onClose}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          void submit(event.currentTarget);
        }}
      >
        <h2 id="question">{question.title}</h2>
        <p>{question.text}</p>
        {question.fields?.map((field) => (
          <Input key={field.name} field={field} />
        ))}
        {error && (
          <p class="error" role="alert">
            {error}
          </p>
        )}
        {/* Cancel comes first, so that it has the focus where there is only a yes or no. */}
        <div class="buttons">
          <button type="button" onClick={() => dialog.current?.close()}>
            {isBusy ? "Hide" : "Cancel"}
          </button>
          <button class={verb.destroys ? "primary danger" : "primary"} aria-busy={isBusy}>
            {verb.label}
          </button>
        </div>
      </form>
    </dialog>
  );
}

function Input({ field }: { field: Field }): JSX.Element {
  const { name, label, placeholder, value, max, required, options } = field;
  // Only the first rendering sets the value, which is the user's from then on.
  const choice = useRef<HTMLSelectElement>(null);
  useLayoutEffect(() => void (choice.current && (choice.current.value = value ?? "")), []);
  return (
    <label>
      {label}
      {options ? (
        <select ref={choice} name={name} required={required}>
          {options.map((option) => (
            <option key={option.value} value={option.value}>
              {option.label}
            </option>
          ))}
        </select>
      ) : (
        <input
          {...{ name, placeholder, required, ...(max && { type: "number", min: 1, max }) }}
          defaultValue={value}
          autocomplete="off"
          spellcheck={false}
          onFocus={(event) => event.currentTarget.select()}
        />
      )}
    </label>
  );
}

function answersIn(form: HTMLFormElement): Answers {
  const answers: Answers = {};
  for (const { name, type, value } of form.querySelectorAll<HTMLInputElement | HTMLSelectElement>("input, select")) {
    if (value.trim()) answers[name] = type === "number" ? Number(value) : value.trim();
  }
  return answers;
}
