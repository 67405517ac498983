// Sends forms to the admin API, and keeps the parts of a page that are marked `data-live` fresh.

const REFRESH_MS = 3000;
const notice = document.querySelector("#notice");

function say(text, tone = "good") {
  notice.className = `notice ${tone}`;
  notice.textContent = text;
}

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

function outcome(answer, form) {
  const secret = answer.secret ?? answer.token;
  const missing = [...(answer.unconfirmed ?? []), ...(answer.silent ?? [])];
  if (answer.lastError) return [answer.lastError, "bad"];
  const parts = [
    answer.kill ? "Killed." : (form.dataset.done ?? "Done."),
    answer.confirmed?.length && `Confirmed by ${answer.confirmed.join(", ")}.`,
    missing.length && `Not confirmed by ${missing.join(", ")}.`,
    answer.kill && answer.callCount === 0 && "No call is on record for this id, so check its spelling.",
    ...(answer.notes ?? []),
    secret && `\nCopy the secret now, since it is not shown again:\n${secret}`,
  ];
  return [parts.filter(Boolean).join(" "), missing.length ? "warn" : "good"];
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    const { method, route, body, leftOut } = describe(form, button);
    const headers = { "x-csrf-token": document.querySelector("meta[name=csrf-token]").content };
    const response = await fetch(`/v1/admin/${route}`, { method, headers, body });
    const answer = await response.json();
    if (!response.ok) throw new Error(answer.error.message);
    if (answer.held) return say(previewText(answer, leftOut), "info");
    await refresh(form);
    say(...outcome(answer, form));
  } catch (error) {
    say(error.message, "bad");
  } finally {
    form.ariaBusy = null;
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-filter] select")) target.form.submit();
  if (target.name === "id") recall(target);
});

// Saving replaces an entry whole, so its form starts from what is stored.
function recall({ form, value }) {
  const entry = form.parentElement.querySelector(`li[data-id="${CSS.escape(value.trim())}"]`);
  for (const [name, stored] of Object.entries(entry?.dataset ?? {})) {
    const field = form.elements[name];
    if (field && (field.value === "" || field.options)) field.value = stored;
  }
}

function hasDraft(part) {
  return [...part.querySelectorAll("input, textarea")].some((field) => field.value !== field.defaultValue);
}

// Nothing may move under a person who is typing, or who is about to press a button.
function isInUse(part) {
  return hasDraft(part) || part.contains(document.activeElement) || part.querySelector("form:hover") !== null;
}

// After a form is sent the whole page is renewed, apart from drafts in other forms.
async function refresh(sentForm) {
  const response = await fetch(location.href).catch(() => null);
  if (response?.redirected) return location.reload();
  const page = response?.ok && (await response.text().catch(() => null));
  document.querySelector("#stale").hidden = Boolean(page);
  if (!page) return;
  const fresh = new DOMParser().parseFromString(page, "text/html");
  if (sentForm) {
    for (const form of document.querySelectorAll("form[data-api]")) {
      const next = fresh.querySelector(`form[data-api="${CSS.escape(form.dataset.api)}"]`);
      if (form !== sentForm && hasDraft(form)) next?.replaceWith(form);
    }
    fresh.querySelector("#notice").replaceWith(notice);
    document.querySelector("#content").replaceWith(fresh.querySelector("#content"));
  }
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    if (next && !isInUse(part)) part.replaceWith(next);
  }
  showTimes();
}

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };

function showTimes() {
  for (const time of document.querySelectorAll("time")) {
    const seconds = Math.round((new Date(time.dateTime) - Date.now()) / 1000);
    const [unit, size] = Object.entries(UNITS).find(([, it]) => Math.abs(seconds) >= it) ?? ["second", 1];
    const left = Math.max(seconds, 0);
    time.title = new Date(time.dateTime).toString();
    time.textContent =
      "countdown" in time.dataset
        ? `in ${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`
        : relative.format(Math.trunc(seconds / size) || -0, unit);
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

showTimes();
setInterval(showTimes, 1000);
setTimeout(keepFresh, REFRESH_MS);
