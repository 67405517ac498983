// The controls that work in the page alone, and send nothing.
//
//   data-copy       a button that copies this text, or else the element before it
//   data-add-entry  a button that adds an empty row to its group of entries
//   data-generate   a button that puts a new signing secret into the field of this name
//   data-fills      a field whose value goes into each `data-slot` of this name
//   data-secret     shows the secret that the form beside it has made

import { markDraft } from "./drafts.js";

const COPIED_MS = 1500;
const SIGNING_SECRET_BYTES = 24;

async function copy(button) {
  const text = button.dataset.copy || button.previousElementSibling.textContent;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers offer the clipboard's own interface only over HTTPS.
    const provide = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", provide, { once: true });
    document.execCommand("copy");
  }
  button.toggleAttribute("data-copied", true);
  setTimeout(() => button.removeAttribute("data-copied"), COPIED_MS);
}

// Adds an empty row to a group of entries, and returns it.
export function addEntry(group) {
  const entries = group.querySelectorAll("[data-entry]");
  const last = entries[entries.length - 1];
  const entry = last.cloneNode(true);
  for (const field of entry.querySelectorAll("input")) field.value = "";
  last.after(entry);
  markDraft(group.form);
  return entry;
}

// Keeps a filter from being sent with a period that ends before it begins.
function checkPeriod({ elements: { from, to } }) {
  if (!from || !to) return;
  const isBackwards = from.type === to.type && to.value !== "" && from.value > to.value;
  to.setCustomValidity(isBackwards ? "This is earlier than the start." : "");
}

// Back may bring a page back with what was typed last, which is not what its list is filtered by.
// This is not for a page that has just loaded, since what is typed there is new.
function resetFilters() {
  for (const form of document.querySelectorAll("form[role=search]")) {
    form.reset();
    checkPeriod(form);
  }
}

function generateSecret(button) {
  const bytes = crypto.getRandomValues(new Uint8Array(SIGNING_SECRET_BYTES));
  const field = button.form.elements[button.dataset.generate];
  field.value = `whsec_${btoa(String.fromCharCode(...bytes))}`;
  field.select();
  markDraft(button.form);
}

function fillSlots(name, text) {
  for (const slot of document.querySelectorAll(`[data-slot=${name}]`)) slot.textContent = text;
}

export function showSecret(form, secret) {
  const panel = form.parentElement.querySelector("[data-secret]");
  panel.querySelector("code").textContent = secret;
  panel.hidden = false;
  panel.focus();
  fillSlots("secret", secret);
}

export function startSmallControls() {
  document.addEventListener("click", ({ target }) => {
    if (target.matches("[data-copy]")) copy(target);
    if (target.matches("[data-add-entry]")) {
      addEntry(target.closest("[data-map]")).querySelector("input").focus();
    }
    if (target.matches("[data-generate]")) generateSecret(target);
    if (!target.closest("#switcher")) document.querySelector("#switcher").open = false;
  });
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) resetFilters();
  });
  document.addEventListener("input", ({ target }) => {
    if (target.form) checkPeriod(target.form);
    if (target.dataset.fills)
      fillSlots(target.dataset.fills, target.value.trim().replace(/\/+$/, ""));
  });
}
