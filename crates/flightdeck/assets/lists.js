// Keeps a list still: a refresh never removes or reorders rows, and adds new ones only at the end.
//
//   data-list      the list, with its bar. `data-max-rows` is how long it may grow by itself
//   data-rows      the parent of its rows
//   data-pager     holds the link to the next page, if there is one

import { isFinished, rowsIn } from "./rows.js";

// Each list as the server last showed it.
const freshLists = new WeakMap();
// The rows that were added since a list was last in the server's order.
const addedRows = new Set();

function copyPager(list, fresh) {
  const pager = fresh.querySelector("[data-pager]");
  if (pager) list.querySelector("[data-pager]").replaceWith(pager.cloneNode(true));
}

// Appends the rows that only `fresh` has, as far as the list may grow.
function addNewRows(list, fresh) {
  // A list with a next page does not grow. More rows would push the link away, and it must go on
  // leading to what follows the rows shown.
  if (list.querySelector("[data-pager] a")) return;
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

// Says in the list's bar what `updateList` would change.
export function describeList(list) {
  const shown = rowsIn(list);
  const open = [...shown.values()].filter((row) => !isFinished(row));
  const fresh = freshLists.get(list) ?? list;
  const freshIds = [...rowsIn(fresh).keys()];
  const counts = [
    [freshIds.filter((id) => !shown.has(id)).length, "more to show"],
    [open.filter((row) => addedRows.has(row)).length, "new at the end"],
    [shown.size - open.length, "finished"],
    [open.filter((row) => !freshIds.includes(row.dataset.row)).length, "no longer on this page"],
  ];
  const changes = counts
    .filter(([count]) => count > 0)
    .map(([count, words]) => `${count} ${words}`);
  const isInOrder = open.every((row, index) => row.dataset.row === freshIds[index]);
  if (changes.length === 0 && !isInOrder) changes.push("The order has changed");

  const text = changes.join(" · ");
  const status = list.querySelector(".list-bar [role=status]");
  // Unchanged text is left alone, since a screen reader would read it out again.
  if (status.textContent !== text) status.textContent = text;
  list.querySelector("[data-update]").disabled = text === "";
}

export function extendList(list, fresh) {
  freshLists.set(list, fresh);
  addNewRows(list, fresh);
}

// Clears finished rows and takes the server's order, when the person asks for it.
// It uses the last refresh, since waiting for another would move the rows at a moment that nobody
// expects.
export function updateList(list) {
  const fresh = freshLists.get(list) ?? list.cloneNode(true);
  const shown = rowsIn(list);
  const rows = [];
  for (const [id, freshRow] of rowsIn(fresh)) {
    const row = shown.get(id) ?? freshRow.cloneNode(true);
    if (isFinished(row)) freshRow.remove();
    else rows.push(row);
  }
  list.querySelector("[data-rows]").replaceChildren(...rows);
  copyPager(list, fresh);
  addedRows.clear();
  describeList(list);
}
