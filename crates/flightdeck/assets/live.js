// Keeps the page live. It reads the page again every few seconds, and says so when it cannot.
//
//   data-live     a part that is patched
//   data-address  on a row: a page that shows the row in any state

import { describeList, isFinished, patchList, rowsIn } from "./lists.js";
import { patch, setInert } from "./patch.js";
import { changePage } from "./presses.js";
import { showTimes } from "./times.js";

// Raise this, here and in `shell.html`, whenever an older script would misread the pages.
const PAGE_FORMAT = "2";
const REFRESH_MS = 2000;
// A page that is costly to make waits this many times as long as it took, to spare the database.
const REST_FACTOR = 3;
const MAX_REST_MS = 10_000;
// A page that takes this long is waited for, but the one shown is said to be out of date.
const SLOW_MS = 5000;
const READ_TIMEOUT_MS = 20_000;
// How many rows that have left the server's page one refresh reads. They cost a request each, so
// they take turns.
const ROWS_READ_PER_REFRESH = 10;

// When the page that is shown was asked for, or the last action ended. A page that was asked for
// before that is out of date when it arrives.
let currentSince = 0;
let lastAnsweredAt = new Date();
// For each row, when it was last read from its own address.
const readAloneAt = new WeakMap();

export function isOwnFormat(page) {
  return page.querySelector("meta[name=page-format]")?.content === PAGE_FORMAT;
}

// Returns the page at an address, or else the status and a sentence about why there is none.
export async function readPage(address) {
  let response;
  let page;
  try {
    response = await fetch(address, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return { why: "Flightdeck does not answer." };
  }

  const { status } = response;
  if (response.redirected)
    return {
      status,
      why: "Your sign-in has ended. Sign in again in another tab, or reload this one.",
    };
  if (!response.ok) {
    const error = page.querySelector("#error")?.textContent;
    return { status, why: error ? `Flightdeck says: ${error}.` : "Flightdeck does not answer." };
  }
  if (!isOwnFormat(page)) return { status, why: "Another release has answered. Please reload." };
  showTimes(page);
  return { status, page };
}

// Shows the banner, or hides it if there is no reason.
function sayStale(why) {
  const banner = document.querySelector("#stale");
  const since = lastAnsweredAt.toISOString().slice(11, 19);
  const text = why ? `This page may be out of date: it is as of ${since} UTC. ${why}` : "";
  changePage(() => {
    if (banner.textContent !== text) banner.firstElementChild.textContent = text;
    banner.hidden = !why;
    document.body.toggleAttribute("data-stale", Boolean(why));
  });
}

function listsWithCopies(page) {
  const lists = [...document.querySelectorAll("[data-list]")];
  return lists.map((list) => [list, page.getElementById(list.id)]).filter(([, fresh]) => fresh);
}

function patchPage(page, askedAt) {
  for (const part of document.querySelectorAll("[data-live]")) {
    patch(part, page.getElementById(part.id), askedAt);
  }
  for (const [list, fresh] of listsWithCopies(page)) patchList(list, fresh, askedAt);
  // Signing in again in another tab makes a new token.
  const tokenIn = (each) => each.querySelector("meta[name=csrf-token]");
  tokenIn(document).content = tokenIn(page).content;
}

// Hides all of a row's forms, and says in their place what became of it.
export function markFinished(row, outcome) {
  for (const form of row.querySelectorAll("form")) setInert(form, true);
  row.toggleAttribute("data-finished", true);
  const label = row.querySelector(".outcome") ?? row.querySelector(".state");
  label.textContent = outcome;
}

// Reads one row from its own address. A row that has left the server's page may be finished, or
// only pushed to another page, and that address tells which.
async function refreshRow(row) {
  const askedAt = performance.now();
  readAloneAt.set(row, askedAt);
  const { status, page } = await readPage(row.dataset.address);
  const fresh = page?.querySelector("[data-address]");
  if (fresh) changePage(() => patch(row, fresh, askedAt));
  if (status === 410) markFinished(row, "Gone");
}

// The rows that `page` lacks: first the open ones, and of those the ones that have waited longest.
// A finished row is read too, since its call may run only now.
function rowsToRead(page) {
  const missing = [];
  for (const [list, fresh] of listsWithCopies(page)) {
    const freshRows = rowsIn(fresh);
    for (const [id, row] of rowsIn(list)) {
      if (row.dataset.address && !freshRows.has(id)) missing.push(row);
    }
  }
  const lastRead = (row) => readAloneAt.get(row) ?? 0;
  missing.sort((a, b) => lastRead(a) - lastRead(b));
  const open = missing.filter((row) => !isFinished(row));
  const finished = missing.filter(isFinished);
  return [...open.slice(0, ROWS_READ_PER_REFRESH), ...finished.slice(0, 2)];
}

async function refresh() {
  const askedAt = performance.now();
  const slowTimer = setTimeout(sayStale, SLOW_MS, "Flightdeck is slow to answer.");
  const { page, why } = await readPage(location.href);
  clearTimeout(slowTimer);
  if (askedAt < currentSince) return;
  if (page) lastAnsweredAt = new Date();
  sayStale(why);
  if (!page) return;

  currentSince = askedAt;
  changePage(() => patchPage(page, askedAt));
  const describeLists = () => document.querySelectorAll("[data-list]").forEach(describeList);
  // The next refresh does not wait for these, so a row that does not answer holds nothing up.
  const rows = rowsToRead(page);
  if (rows.length === 0) describeLists();
  else Promise.all(rows.map(refreshRow)).then(describeLists);
}

// Reads the page after an action. Refreshes that are already on their way are out of date.
export async function refreshAfterAction(row) {
  currentSince = performance.now();
  if (row?.dataset.address) refreshRow(row);
  await refresh();
}

export function keepLive() {
  if (!document.querySelector("main[data-live]")) return;
  const refreshAgainAndAgain = async () => {
    const startedAt = performance.now();
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      sayStale("It could not be brought up to date. Please reload.");
      throw error;
    } finally {
      const isStale = document.body.hasAttribute("data-stale");
      const rest = isStale ? 0 : REST_FACTOR * (performance.now() - startedAt);
      setTimeout(refreshAgainAndAgain, Math.min(Math.max(rest, REFRESH_MS), MAX_REST_MS));
    }
  };
  setTimeout(refreshAgainAndAgain, REFRESH_MS);
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) refresh();
  });
}
