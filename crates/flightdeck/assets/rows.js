// Changes a row in place. Its buttons and fields are never replaced, so they keep their target,
// focus and draft.
//
//   data-row       the row's identity, which is also the address of a page that shows it in any
//                  state
//   data-part      a piece of the row that a refresh may change
//   data-finished  nothing more can be done with the row
//   inert          on a form: it does not apply now, and is hidden but keeps its space

const knownAt = new WeakMap();

// The time of the newest news of this row, on the clock of `performance.now()`.
export function lastKnown(row) {
  return knownAt.get(row) ?? 0;
}

// Returns the rows in their order, by identity.
export function rowsIn(parent) {
  const rows = [...parent.querySelectorAll("[data-row]")];
  return new Map(rows.map((row) => [row.dataset.row, row]));
}

export function isFinished(row) {
  return row.hasAttribute("data-finished");
}

// Copies the content of `fresh` into a part. An unchanged part is left alone, which keeps a
// selection in it.
export function patchPart(part, fresh) {
  if (part.innerHTML === fresh.innerHTML) return;
  part.replaceChildren(...fresh.cloneNode(true).childNodes);
}

// Hides a form. If it has the focus, that goes to the row, where a second Enter does nothing and
// Tab carries on from the same place.
function hideForm(row, form) {
  if (form.contains(document.activeElement)) {
    row.tabIndex = -1;
    row.focus({ preventScroll: true });
  }
  form.inert = true;
}

// Brings a row up to date. `fresh` is the same row, from a page that was asked for at `askedAt`.
export function patchRow(row, fresh, askedAt) {
  // An answer that was on its way during an action may show the row as it was before.
  if (askedAt < lastKnown(row) || row.querySelector("[aria-busy]")) return;
  knownAt.set(row, askedAt);
  const freshParts = fresh.querySelectorAll("[data-part]");
  for (const [index, part] of row.querySelectorAll("[data-part]").entries()) {
    patchPart(part, freshParts[index]);
  }
  const freshForms = fresh.querySelectorAll("form");
  for (const [index, form] of row.querySelectorAll("form").entries()) {
    if (freshForms[index].inert) hideForm(row, form);
    else form.inert = false;
  }
  row.toggleAttribute("data-finished", isFinished(fresh));
}

// Hides a form that has done its work, until the server says that it applies again.
export function markSent(row, form) {
  knownAt.set(row, performance.now());
  hideForm(row, form);
}

// Hides all of a row's forms, and says in their place what became of it.
export function markFinished(row, outcome) {
  for (const form of row.querySelectorAll("form")) markSent(row, form);
  row.toggleAttribute("data-finished", true);
  const label = row.querySelector(".outcome") ?? row.querySelector(".state");
  label.textContent = outcome;
}
