// Sends forms to the admin API.
//
//   data-api      the method and the route
//   data-confirm  a question to ask first
//   data-subject  what the form acts on, for the notice
//   data-done     what the notice says on success, on the form or on a button
//   data-outcome  on a button that finishes its row: what the row then says

import { say } from "./notice.js";
import { ignoreEarlierRefreshes, refresh, refreshRow, renewPage } from "./refresh.js";
import { isFinished, markFinished, markSent } from "./rows.js";

// How long a row's action may take. The row is not refreshed meanwhile, so that wait must end.
const ROW_TIMEOUT_MS = 30_000;

function readJson(field) {
  try {
    return JSON.parse(field.value);
  } catch {
    // The parser's own message quotes the text, which may be a secret.
    const example = field.placeholder ? `For example: ${field.placeholder}` : "";
    throw new Error(`The ${field.name} must be valid JSON. ${example}`);
  }
}

// Returns a field's value in the form that the API takes.
function readField(field, value) {
  if ("json" in field.dataset) return readJson(field);
  if (field.type === "datetime-local") return new Date(value).toISOString();
  return value;
}

// Returns the request that a form stands for. `{name}` in its route takes the field of that name,
// and the other fields make the body.
function describe(form, button) {
  const fields = new Map(new FormData(form, button));
  const take = (_, name) => {
    const value = fields.get(name);
    fields.delete(name);
    return encodeURIComponent(value.trim());
  };
  const template = button?.dataset.api ?? form.dataset.api;
  const [method, route] = template.replace(/\{(\w+)\}/g, take).split(" ");
  let body = {};
  for (const [name, value] of fields) {
    const field = form.elements[name];
    if ("changes" in form.dataset) {
      if (value === field.defaultValue) continue;
      body[name] = value.trim() === "" ? null : value;
    } else if (value !== "") {
      body[name] = readField(field, value);
    }
  }
  if (form.dataset.body) body = body[form.dataset.body] ?? [];
  if (button && "preview" in button.dataset) {
    const replayed = Object.entries(body).filter(([key]) => /^(agentic|approval)\./.test(key));
    const settings = Object.fromEntries(replayed);
    const leftOut = Object.keys(body).filter((key) => !(key in settings));
    return { method, route, body: JSON.stringify({ settings }), leftOut };
  }
  return { method, route, body: JSON.stringify(body) };
}

function previewText({ items, held, sessions }, leftOut) {
  const lines = [];
  if (leftOut.length > 0) lines.push(`A preview cannot show the effect of ${leftOut.join(", ")}.`);
  for (const item of items) {
    lines.push(`${item.sessionId}: refused at call ${item.refusedAt}. ${item.reason}`);
  }
  for (const item of held) {
    lines.push(`${item.sessionId}: held at call ${item.heldAt[0]} by ${item.rule}`);
  }
  const counts = `${items.length} would be refused and ${held.length} held`;
  const totals = `Of ${sessions} sessions, ${counts}.`;
  return [`${totals} Nothing is saved yet.`, ...lines.slice(0, 10)].join("\n");
}

// Returns the notice's text and tone for an answer of the API.
function outcome(answer, done) {
  const secret = answer.secret ?? answer.token;
  const missing = [...(answer.unconfirmed ?? []), ...(answer.silent ?? [])];
  if (answer.lastError) return [answer.lastError, "bad"];
  const parts = [done];
  if (answer.confirmed?.length > 0) parts.push(`Confirmed by ${answer.confirmed.join(", ")}.`);
  if (missing.length > 0) parts.push(`Not confirmed by ${missing.join(", ")}.`);
  if (answer.kill && answer.callCount === 0) {
    parts.push("No call is on record for this id, so check its spelling.");
  }
  parts.push(...(answer.notes ?? []));
  if (secret) parts.push(`\nCopy the secret now, since it is not shown again:\n${secret}`);
  const tone = missing.length > 0 ? "warn" : "good";
  return [parts.filter(Boolean).join(" "), tone];
}

// Returns the API's answer, or throws an error that a person can read.
async function callApi({ method, route, body }, signal) {
  const headers = { "x-csrf-token": document.querySelector("meta[name=csrf-token]").content };
  const options = { method, headers, body, signal };
  const response = await fetch(`/v1/admin/${route}`, options).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!answer) throw new Error("Flightdeck did not answer, so this may or may not have happened.");
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// Returns what a form acted on. One that stands alone has no subject of its own, but the answer to
// a kill by id names the session.
function subjectOf(form, answer) {
  if (answer.sessionId && !form.dataset.subject) {
    return `Session ${answer.sessionId} in ${answer.workspaceId}`;
  }
  return form.dataset.subject;
}

// Shows on the page that a form has done its work. Only a page without a live list is ever
// replaced.
async function showSuccess(form, button, row) {
  if (row && !row.isConnected && !row.dataset.row) {
    // Another form has renewed the page meanwhile, so this entry's successor must be read again.
    await renewPage(form);
  } else if (button?.dataset.outcome) {
    markFinished(row, button.dataset.outcome);
  } else if (row?.dataset.row) {
    markSent(row, form);
  } else if (document.querySelector("[data-list]")) {
    form.reset();
  } else if (!row || "renewsPage" in form.dataset) {
    await renewPage(form);
  }
}

export async function send(form, button) {
  if (form.ariaBusy || form.inert) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const row = form.closest("[data-row], .entries li");
  form.ariaBusy = "true";
  try {
    const request = describe(form, button);
    const signal = row ? AbortSignal.timeout(ROW_TIMEOUT_MS) : null;
    const answer = await callApi(request, signal);
    if (answer.held) return say(previewText(answer, request.leftOut), "info");
    await showSuccess(form, button, row);
    const done = button?.dataset.done ?? form.dataset.done ?? "Done.";
    const [text, tone] = outcome(answer, done);
    say(text, tone, subjectOf(form, answer));
  } catch (error) {
    say(error.message, "bad", form.dataset.subject);
  } finally {
    form.ariaBusy = null;
  }
  // The page is read again even after a failure, since someone else may have acted first.
  ignoreEarlierRefreshes();
  if (row?.dataset.row) await refreshRow(row);
  await refresh();
}

// Fills a form from the stored entry whose id was typed, since saving replaces an entry whole.
export function recall({ form, value }) {
  const entry = form.parentElement.querySelector(`li[data-id="${CSS.escape(value.trim())}"]`);
  if (entry && isFinished(entry)) return;
  for (const [name, stored] of Object.entries(entry?.dataset ?? {})) {
    const field = form.elements[name];
    if (!field) continue;
    const isSelect = Boolean(field.options);
    if (field.value === "" || isSelect) field.value = stored;
  }
}
