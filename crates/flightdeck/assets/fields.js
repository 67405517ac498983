// Reads a form's fields as the admin API takes them, and shows an error at the field that it is
// about. A field's name is that of its member in the body, in which `/` leads into an object.
// A form with a field for a file sends that file as its body.
//
//   data-json           the value is JSON
//   data-query          the value goes into the query. With "trial", only into a trial's
//   data-map            on a group of `data-entry` rows, whose first field names the entry. It makes
//                       an object. With `data-repeats`, an entry that is given twice makes a list
//   data-member         on an entry's other fields, if its value is an object
//   data-sends-changes  on a form: only changed fields are sent, and an emptied one as null

import { isChanged, markDraft } from "./drafts.js";

// A mistake that is found before anything is sent.
export class FieldError extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

export function fieldsOf(form) {
  return [...form.querySelectorAll("input, select, textarea")];
}

// A page is shown before its script arrives, so a person may have typed already. This tells the
// listeners, which were not there to hear it.
export function announceEarlyInput() {
  for (const field of fieldsOf(document)) {
    if (isChanged(field)) field.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

function sentValue(field) {
  const text = field.value.trim();
  if (field.type === "datetime-local") return new Date(`${text}Z`).toISOString();
  if (!("json" in field.dataset)) return text;
  try {
    return JSON.parse(text);
  } catch {
    throw new FieldError("This must be valid JSON.", field);
  }
}

function setMember(body, field, value) {
  const path = field.name.split("/");
  const name = path.pop();
  let object = body;
  for (const step of path) object = object[step] ??= {};

  if (field.type === "checkbox" && !("json" in field.dataset)) {
    object[name] = [...(object[name] ?? []), value];
  } else if (name in object) {
    throw new FieldError("Either give a new value or remove the stored one, but not both.", field);
  } else {
    object[name] = value;
  }
}

function readEntry(entry) {
  const [nameField, ...valueFields] = fieldsOf(entry);
  const name = nameField.value.trim();
  const filled = valueFields.filter((field) => field.value.trim() !== "");
  if (name === "" && filled.length === 0) return null;
  if (name === "") throw new FieldError("This is needed too.", nameField);
  if (filled.length === 0) throw new FieldError("This is needed too.", valueFields[0]);

  const members = filled.map((field) => [field.dataset.member, sentValue(field)]);
  const value = filled[0].dataset.member ? Object.fromEntries(members) : sentValue(filled[0]);
  return { name, value, nameField };
}

// Returns the object that a group of entries stands for, or nothing if all are empty.
function readMap(group) {
  const map = new Map();
  for (const row of group.querySelectorAll("[data-entry]")) {
    const entry = readEntry(row);
    if (!entry) continue;
    if (!map.has(entry.name)) {
      map.set(entry.name, entry.value);
    } else if ("repeats" in group.dataset) {
      map.set(entry.name, [map.get(entry.name), entry.value].flat());
    } else {
      throw new FieldError("This is given twice.", entry.nameField);
    }
  }
  return map.size > 0 ? Object.fromEntries(map) : undefined;
}

// A field that the form's other choices have hidden does not apply. One in a closed `<details>` does.
function applies(field) {
  const group = field.closest(".field, fieldset");
  return !group || getComputedStyle(group).display !== "none";
}

// Returns the body, the query, and the query that only a trial takes.
export function readFields(form, button) {
  const file = form.querySelector("input[type=file]")?.files[0];
  const read = { body: file ?? {}, query: {}, trialQuery: {} };
  for (const group of form.querySelectorAll("[data-map]")) {
    const map = readMap(group);
    if (map) read.body[group.dataset.map] = map;
  }

  const named = [...fieldsOf(form), button].filter((field) => field?.name && applies(field));
  for (const field of named) {
    const isEmpty = field.value.trim() === "" || (field.type === "checkbox" && !field.checked);
    if ("sendsChanges" in form.dataset) {
      // A pattern may begin or end with a space, so nothing is trimmed here.
      if (isChanged(field)) read.body[field.name] = isEmpty ? null : field.value;
    } else if (isEmpty) {
      if (field.required) throw new FieldError("This needs more than spaces.", field);
    } else if (field.dataset.query === "trial") {
      read.trialQuery[field.name] = sentValue(field);
    } else if ("query" in field.dataset) {
      read.query[field.name] = sentValue(field);
    } else {
      setMember(read.body, field, sentValue(field));
    }
  }
  return read;
}

// Returns the field that an error of the API names first, as in "`expires-at` has passed".
export function fieldNamedIn(form, message) {
  const fields = fieldsOf(form).filter((field) => field.name && field.type !== "hidden");
  for (const [, quoted, path] of message.matchAll(/`([^`]+)`|invalid: ([\w.-]+):/g)) {
    const name = quoted ?? path.replaceAll(".", "/");
    const found = fields.find((field) => field.name === name && applies(field));
    if (found) return found;
  }
  return null;
}

export function clearErrors(form) {
  for (const error of form.querySelectorAll(".field-error")) error.remove();
  for (const field of fieldsOf(form)) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-errormessage");
  }
  const general = form.querySelector("[data-error]");
  if (general) general.hidden = true;
}

// Shows an error at a field, or else at the end of its form. Returns false if the form has no place for one.
export function showError(form, message, field) {
  const general = form.querySelector("[data-error]");
  if (!general) return false;
  // A refresh would otherwise take the error away again.
  markDraft(form);
  if (!field) {
    general.textContent = message;
    general.hidden = false;
    general.scrollIntoView({ block: "nearest" });
    return true;
  }

  const error = document.createElement("p");
  error.className = "notice bad field-error";
  error.id = `error-${Math.round(performance.now())}`;
  error.role = "alert";
  error.textContent = message;
  field.ariaInvalid = "true";
  field.setAttribute("aria-errormessage", error.id);
  (field.closest(".row") ?? field.closest("label") ?? field).after(error);
  field.closest("details")?.setAttribute("open", "");
  field.focus();
  error.scrollIntoView({ block: "nearest" });
  return true;
}
