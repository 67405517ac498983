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

function shownValue(field) {
  return field.type === "checkbox" ? field.checked : field.value;
}

// A field's value as the server gave it. It is read from a copy that has been reset, because a
// browser tidies some values, such as times, and that is no change by the person.
export function givenValue(field) {
  const copy = field.cloneNode(true);
  const form = document.createElement("form");
  form.append(copy);
  form.reset();
  return shownValue(copy);
}

export function isChanged(field) {
  return shownValue(field) !== givenValue(field);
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
}
