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

// A row is not refreshed while its action is on its way, so that wait must end.
const ROW_TIMEOUT_MS = 30_000;

function readJson(field) {
  try {
    return JSON.parse(field.value);
  } catch {
    // The parser's own message quotes the text, which may be a secret.
    throw new Error(
      `The ${field.name} must be valid JSON. ${field.placeholder && `For example: ${field.placeholder}`}`,
    );
  }
}

// `{name}` in a form's route takes the field of that name, and the other fields make the body.
function describe(form, button) {
  const fields = new Map(new FormData(form, button));
  const take = (_, name) => {
    const value = fields.get(name);
    fields.delete(name);
    return encodeURIComponent(value);
  };
  const [method, route] = (button?.dataset.api ?? form.dataset.api).replace(/\{(\w+)\}/g, take).split(" ");
  let body = {};
  for (const [name, value] of fields) {
    const field = form.elements[name];
    if ("changes" in form.dataset) {
      if (value !== field.defaultValue) body[name] = value.trim() === "" ? null : value;
    } else if (value !== "") {
      if ("json" in field.dataset) body[name] = readJson(field);
      else body[name] = field.type === "datetime-local" ? new Date(value).toISOString() : value;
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
  const lines = [
    ...(leftOut.length ? [`A preview cannot show the effect of ${leftOut.join(", ")}.`] : []),
    ...items.map((it) => `${it.sessionId}: refused at call ${it.refusedAt}. ${it.reason}`),
    ...held.map((it) => `${it.sessionId}: held at call ${it.heldAt[0]} by ${it.rule}`),
  ];
  const totals = `Of ${sessions} sessions, ${items.length} would be refused and ${held.length} held.`;
  return [`${totals} Nothing is saved yet.`, ...lines.slice(0, 10)].join("\n");
}

function outcome(answer, done) {
  const secret = answer.secret ?? answer.token;
  const missing = [...(answer.unconfirmed ?? []), ...(answer.silent ?? [])];
  if (answer.lastError) return [answer.lastError, "bad"];
  const parts = [
    done,
    answer.confirmed?.length && `Confirmed by ${answer.confirmed.join(", ")}.`,
    missing.length && `Not confirmed by ${missing.join(", ")}.`,
    answer.kill && answer.callCount === 0 && "No call is on record for this id, so check its spelling.",
    ...(answer.notes ?? []),
    secret && `\nCopy the secret now, since it is not shown again:\n${secret}`,
  ];
  return [parts.filter(Boolean).join(" "), missing.length ? "warn" : "good"];
}

// Returns the API's answer, or throws an error that a person can read.
async function callApi({ method, route, body }, signal) {
  const headers = { "x-csrf-token": document.querySelector("meta[name=csrf-token]").content };
  const response = await fetch(`/v1/admin/${route}`, { method, headers, body, signal }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!answer) throw new Error("Flightdeck did not answer, so this may or may not have happened.");
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// A form that stands alone has no subject of its own, but the answer to a kill by id names the session.
function subjectOf(form, answer) {
  if (answer.sessionId && !form.dataset.subject)
    return `Session ${answer.sessionId} in ${answer.workspaceId}`;
  return form.dataset.subject;
}

// Shows on the page that a form has done its work. Only a page without a live list is ever replaced.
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
  } else if (!row) {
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
    const answer = await callApi(request, row ? AbortSignal.timeout(ROW_TIMEOUT_MS) : null);
    if (answer.held) return say(previewText(answer, request.leftOut), "info");
    await showSuccess(form, button, row);
    const [text, tone] = outcome(answer, button?.dataset.done ?? form.dataset.done ?? "Done.");
    say(text, tone, subjectOf(form, answer));
  } catch (error) {
    say(error.message, "bad", form.dataset.subject);
  } finally {
    form.ariaBusy = null;
  }
  // Also after a failure, since someone else may have acted first.
  ignoreEarlierRefreshes();
  if (row?.dataset.row) await refreshRow(row);
  await refresh();
}

// Saving replaces an entry whole, so its form starts from what is stored.
export function recall({ form, value }) {
  const entry = form.parentElement.querySelector(`li[data-id="${CSS.escape(value.trim())}"]`);
  if (entry && isFinished(entry)) return;
  for (const [name, stored] of Object.entries(entry?.dataset ?? {})) {
    const field = form.elements[name];
    if (field && (field.value === "" || field.options)) field.value = stored;
  }
}
