// Knows which forms a person has begun to fill in.

const drafts = new WeakSet();

export function hasDraft(form) {
  return drafts.has(form);
}

export function markDraft(form) {
  drafts.add(form);
}

export function dropDraft(form) {
  drafts.delete(form);
}

// A field's value as the server gave it.
export function givenValue(field) {
  if (field.type === "checkbox") return field.defaultChecked;
  if (!field.options) return field.defaultValue;
  const options = [...field.options];
  return (options.find((option) => option.defaultSelected) ?? options[0]).value;
}

export function isChanged(field) {
  const value = field.type === "checkbox" ? field.checked : field.value;
  return value !== givenValue(field);
}

export function trackDrafts() {
  document.addEventListener("input", ({ target }) => {
    if (target.form) markDraft(target.form);
  });
  document.addEventListener("reset", ({ target }) => dropDraft(target));

  addEventListener("beforeunload", (event) => {
    const editor = document.querySelector("#editor");
    const fields = editor?.querySelectorAll("input, select, textarea") ?? [];
    if (hasDraft(editor) && [...fields].some(isChanged)) event.preventDefault();
  });

  // After Back, a browser restores what was typed last, which is not what the list is filtered by.
  addEventListener("pageshow", () => {
    for (const form of document.querySelectorAll("form[role=search]")) form.reset();
  });
}
