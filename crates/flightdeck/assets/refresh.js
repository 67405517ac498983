// Reads the page again, and brings in what has changed.
//
//   data-live    a part without buttons, whose content is replaced
//   data-pauses  on such a part: it waits while the person reads it, and says so

import { describeList, extendList } from "./lists.js";
import { changePage } from "./presses.js";
import { isFinished, lastKnown, markFinished, patchPart, patchRow, rowsIn } from "./rows.js";
import { showTimes } from "./times.js";

const REFRESH_MS = 3000;
// How many rows that have left the server's page one refresh reads. They cost a request each, so
// they take turns.
const ROWS_READ_PER_REFRESH = 10;

// The time of the last refresh or action. A page that was asked for before it is out of date when
// it arrives.
let currentSince = 0;

// Returns the status, and the page if there is one.
async function fetchPage(address) {
  const response = await fetch(address).catch(() => null);
  if (response?.redirected) {
    // The sign-in has ended.
    location.reload();
    return {};
  }
  if (!response?.ok) return { status: response?.status };
  const html = await response.text().catch(() => null);
  if (!html) return { status: response.status };
  const page = new DOMParser().parseFromString(html, "text/html");
  showTimes(page);
  return { status: response.status, page };
}

async function fetchThisPage() {
  const { page } = await fetchPage(location.href);
  document.querySelector("#stale").hidden = Boolean(page);
  return page;
}

function isBeingRead(part) {
  const isScrolledInto = part.getBoundingClientRect().top < 0;
  return isScrolledInto || part.matches(":hover, :focus-within");
}

function patchPage(page, askedAt) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const isPaused = part.hasAttribute("data-pauses") && isBeingRead(part);
    part.toggleAttribute("data-paused", isPaused);
    if (!isPaused) patchPart(part, page.getElementById(part.id));
  }
  const freshRows = rowsIn(page);
  for (const [id, row] of rowsIn(document)) {
    if (freshRows.has(id)) patchRow(row, freshRows.get(id), askedAt);
  }
  for (const list of document.querySelectorAll("[data-list]")) {
    extendList(list, page.getElementById(list.id));
  }
}

// Reads one row from its own address. A row that has left the server's page may be finished, or
// only pushed to another page, and that address tells which.
export async function refreshRow(row) {
  const askedAt = performance.now();
  const { status, page } = await fetchPage(row.dataset.row);
  const fresh = page?.querySelector("[data-row]");
  if (fresh) changePage(() => patchRow(row, fresh, askedAt));
  if (status === 410) markFinished(row, "Gone");
}

// The open rows that `page` lacks, starting with those that have waited longest.
function rowsToRead(page) {
  const freshRows = rowsIn(page);
  const missing = [...rowsIn(document).values()].filter((row) => !freshRows.has(row.dataset.row));
  const open = missing.filter((row) => !isFinished(row));
  open.sort((a, b) => lastKnown(a) - lastKnown(b));
  return open.slice(0, ROWS_READ_PER_REFRESH);
}

export async function refresh() {
  const askedAt = performance.now();
  const page = await fetchThisPage();
  if (!page || askedAt < currentSince) return;
  currentSince = askedAt;
  changePage(() => patchPage(page, askedAt));
  await Promise.all(rowsToRead(page).map(refreshRow));
  for (const list of document.querySelectorAll("[data-list]")) describeList(list);
}

// Discards the refreshes that are already on their way, since an action has made them out of date.
export function ignoreEarlierRefreshes() {
  currentSince = performance.now();
}

export function keepFresh() {
  setTimeout(async () => {
    try {
      if (!document.hidden) await refresh();
    } finally {
      keepFresh();
    }
  }, REFRESH_MS);
}

function hasDraft(part) {
  const fields = [...part.querySelectorAll("input, textarea")];
  return fields.some((field) => field.value !== field.defaultValue);
}

// Replaces the whole content after a form has saved something, apart from drafts in other forms.
export async function renewPage(sentForm) {
  const page = await fetchThisPage();
  if (!page) return;
  changePage(() => {
    for (const form of document.querySelectorAll("form[data-api]")) {
      const next = page.querySelector(`form[data-api="${CSS.escape(form.dataset.api)}"]`);
      if (form !== sentForm && hasDraft(form)) next?.replaceWith(form);
    }
    document.querySelector("#content").replaceWith(page.querySelector("#content"));
  });
}
