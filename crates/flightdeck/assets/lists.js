// Decides when the rows of a list may be added, removed and reordered. Each row that is shown is
// patched in any case.
//
//   data-list      "still": its rows have buttons. It only grows at its end, up to `data-max-rows`,
//                  until the person asks for more.
//                  "feed": it follows the server, but pauses while it is being read
//   data-rows      the parent of its rows
//   data-pager     holds the links to other pages
//   data-finished  on a row: nothing more can be done with it

import { patch, patchChildren, rescueFocus } from "./patch.js";
import { changePage } from "./presses.js";

// How long after a pointer has moved over a feed it is taken to be aiming at a row.
const AIMING_MS = 2500;

// Each list as the server last showed it.
const freshLists = new WeakMap();
// For each list, when a pointer last moved over it.
const pointedAt = new WeakMap();
// The rows that were added since their list was last in the server's order.
let addedRows = new WeakSet();

// Returns a list's rows in their order, by identity.
export function rowsIn(list) {
  const rows = [...list.querySelector("[data-rows]").children];
  return new Map(rows.map((row) => [row.dataset.row, row]));
}

export function isFinished(row) {
  return row.hasAttribute("data-finished");
}

function isFeed(list) {
  return list.dataset.list === "feed";
}

function isBeingRead(list) {
  const rows = list.querySelector("[data-rows]");
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode(rows, true);
  const isScrolledInto = rows.getBoundingClientRect().top < 0;
  const isAimedAt = performance.now() - pointedAt.get(list) < AIMING_MS;
  const isInUse = rows.querySelector("[open], :focus-visible, [aria-busy]") !== null;
  return hasSelection || isScrolledInto || isAimedAt || isInUse;
}

function copyPager(list, fresh) {
  const pager = list.querySelector("[data-pager]");
  if (pager) patchChildren(pager, fresh.querySelector("[data-pager]"), performance.now());
}

// Appends the rows that only `fresh` has, as far as the list may grow.
function appendNewRows(list, fresh) {
  // A list with a next page does not grow. More rows would push the link away, and it must go on
  // leading to what follows the rows shown.
  if (list.querySelector("[rel=next]")) return;
  const shown = rowsIn(list);
  const parent = list.querySelector("[data-rows]");
  for (const [id, freshRow] of rowsIn(fresh)) {
    if (shown.has(id)) continue;
    if (parent.childElementCount >= Number(list.dataset.maxRows)) return;
    const row = freshRow.cloneNode(true);
    parent.append(row);
    if (shown.size > 0) addedRows.add(row);
  }
  copyPager(list, fresh);
}

// Takes the server's rows in the server's order, and drops the finished ones.
function followServer(list, fresh) {
  const shown = rowsIn(list);
  const wanted = rowsIn(fresh);
  for (const [id, row] of shown) {
    if (wanted.has(id) && !isFinished(row)) continue;
    wanted.get(id)?.remove();
    wanted.delete(id);
    rescueFocus(row);
    row.remove();
  }

  const parent = list.querySelector("[data-rows]");
  for (const [index, [id, freshRow]] of [...wanted].entries()) {
    const row = shown.get(id) ?? freshRow.cloneNode(true);
    const occupant = parent.children[index] ?? null;
    if (occupant !== row) parent.insertBefore(row, occupant);
  }
  copyPager(list, fresh);
}

export function patchList(list, fresh, askedAt) {
  freshLists.set(list, fresh);
  const freshRows = rowsIn(fresh);
  for (const [id, row] of rowsIn(list)) {
    if (freshRows.has(id)) patch(row, freshRows.get(id), askedAt);
  }

  if (!isFeed(list)) appendNewRows(list, fresh);
  else if (!isBeingRead(list) || rowsIn(list).size === 0) followServer(list, fresh);
}

// Says in the list's bar what "Update list" would change.
export function describeList(list) {
  const shown = rowsIn(list);
  const open = [...shown.values()].filter((row) => !isFinished(row));
  const freshIds = [...rowsIn(freshLists.get(list) ?? list).keys()];
  const counts = [
    [freshIds.filter((id) => !shown.has(id)).length, "more to show"],
    [open.filter((row) => addedRows.has(row)).length, "new at the end"],
    [shown.size - open.length, "finished"],
    [open.filter((row) => !freshIds.includes(row.dataset.row)).length, "no longer on this page"],
  ];
  let changes = counts.filter(([count]) => count > 0).map(([count, words]) => `${count} ${words}`);
  const isInOrder = open.every((row, index) => row.dataset.row === freshIds[index]);
  if (changes.length === 0 && !isInOrder) changes.push("The order has changed");
  if (isFeed(list) && changes.length > 0) changes = ["Paused while you read", changes[0]];

  const text = changes.join(" · ");
  const status = list.querySelector(".list-bar [role=status]");
  // Unchanged text is left alone, since a screen reader would read it out again.
  if (status.textContent !== text) status.textContent = text;
  list.querySelector("[data-update]").disabled = text === "";
}

// Uses the last refresh, since waiting for another would move the rows at a moment that nobody
// expects.
function updateList(list) {
  followServer(list, freshLists.get(list) ?? list.cloneNode(true));
  addedRows = new WeakSet();
  // The button is about to be disabled, which would drop the focus.
  list.tabIndex = -1;
  list.focus({ preventScroll: true });
  describeList(list);
}

export function startLists() {
  document.addEventListener("click", ({ target }) => {
    if (target.matches("[data-update]"))
      changePage(() => updateList(target.closest("[data-list]")));
  });
  for (const type of ["pointermove", "pointerdown"]) {
    document.addEventListener(type, ({ target }) => {
      const list = target.closest("[data-rows]")?.closest("[data-list]");
      if (list) pointedAt.set(list, performance.now());
    });
  }
}
