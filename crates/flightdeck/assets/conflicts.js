// Helps a person whose save was refused because someone else saved first.

import { givenValue, isChanged } from "./drafts.js";
import { fieldsOf } from "./fields.js";
import { readPage } from "./live.js";
import { patch } from "./patch.js";
import { addEntry } from "./small_controls.js";

function labelOf(field) {
  const label = field.labels?.[0];
  const words = (label?.firstChild.textContent.trim() || label?.textContent.trim()) ?? field.name;
  const entry = field.closest("[data-entry]");
  const name = entry && fieldsOf(entry)[0].defaultValue;
  return name ? `${words} of ${name}` : words;
}

// The entries of a group that the server gave empty, or that the person has added.
function newEntriesIn(group) {
  const entries = [...group.querySelectorAll("[data-entry]")];
  return entries.filter((entry) => fieldsOf(entry)[0].defaultValue === "");
}

// Tells a field from the others of its form, also after entries were added or removed.
function placeOf(field) {
  const entry = field.closest("[data-entry]");
  if (!entry) return field.type === "checkbox" ? `${field.name} ${field.value}` : field.name;
  const group = entry.parentElement;
  const fields = fieldsOf(entry);
  // Where a name may be given twice, only its value tells two entries apart.
  const naming = "repeats" in group.dataset ? fields : fields.slice(0, 1);
  const name = naming.map((each) => each.defaultValue);
  const number = newEntriesIn(group).indexOf(entry);
  return JSON.stringify([group.dataset.map, name, number, fields.indexOf(field)]);
}

// An option is known by its words, since a rule's place has a number that the other may have moved.
function wordsOf(field, value) {
  const option = [...(field.options ?? [])].find((each) => each.value === value);
  return option?.text ?? String(value);
}

// Gives a field a value again. Returns false if that is no longer among its options.
function restore(field, change) {
  if (!field.options) {
    field.value = change.value;
    field.checked = change.checked;
    return true;
  }
  const option = [...field.options].find((each) => each.text === change.words);
  if (option) option.selected = true;
  return Boolean(option);
}

// Makes a form like `fresh`, and puts this person's changes on top. Returns a sentence about each
// field that the other has changed, or that could not be kept.
function merge(form, fresh) {
  const givenWords = (field) => wordsOf(field, givenValue(field));
  const given = new Map(fieldsOf(form).map((field) => [placeOf(field), givenWords(field)]));
  const changes = new Map();
  for (const field of fieldsOf(form).filter(isChanged)) {
    const { value, checked } = field;
    changes.set(placeOf(field), {
      value,
      checked,
      words: wordsOf(field, value),
      label: labelOf(field),
    });
  }
  const groups = [...form.querySelectorAll("[data-map]")];
  const entryCounts = groups.map((group) => newEntriesIn(group).length);
  form.reset();
  patch(form, fresh, performance.now());
  for (const [index, group] of groups.entries()) {
    while (newEntriesIn(group).length < entryCounts[index]) addEntry(group);
  }

  const sentences = [];
  for (const field of fieldsOf(form)) {
    const place = placeOf(field);
    const theirs = givenWords(field);
    const isTheirs = given.has(place) ? given.get(place) !== theirs : theirs !== "";
    if (isTheirs) sentences.push(`Their “${labelOf(field)}” is “${theirs}”.`);
    if (changes.has(place) && restore(field, changes.get(place))) changes.delete(place);
  }
  for (const { label } of changes.values()) sentences.push(`Please give one “${label}” again.`);
  return sentences;
}

// Brings the other's version into a form, and returns what the person should know.
export async function mergeWithLatest(form) {
  const { status, page } = await readPage(location.href);
  if (status === 404) return "They have deleted it.";
  const fresh = page?.getElementById(form.getAttribute("id"));
  if (!fresh) return "Their version could not be read just now. Save again to retry.";
  const advice =
    "The form now has their version with your changes on top. Check it, and save again.";
  return [...merge(form, fresh), advice].join(" ");
}
