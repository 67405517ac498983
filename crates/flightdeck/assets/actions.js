// Carries out what a form stands for. Every change in the console takes this one way.
//
//   data-action          the method and the route in the admin API. A field fills in each `{name}`
//   data-tag             the version that the form shows. A save over any other is refused
//   data-subject         what it acts on. A field with `data-names-subject` adds its value
//   data-workspace       where it acts, unless a field says that
//   data-question        what the dialog asks first, with `data-consequence` below it
//   data-stops-for       it is a kill or a pause, which by default lasts this many seconds
//   data-trial           the address that tries it out, for the dialog
//   data-reason-in-body  the route takes the reason in its body, and not in its query
//   data-is-test         it tests a webhook, so only its answer or the log tells how that went
//   data-done            what the notice says on success, on the form or on a button
//   data-outcome         on a button that finishes its row: what the row then says
//   data-needs-votes     it decides an approval that one vote may not end
//   data-then            the page to open on success, in which `{name}` is the subject's name

import { mergeWithLatest } from "./conflicts.js";
import { confirmAction } from "./dialog.js";
import { dropDraft } from "./drafts.js";
import { clearErrors, FieldError, fieldNamedIn, readFields, showError } from "./fields.js";
import { markFinished, refreshAfterAction } from "./live.js";
import { dismiss, say, sayOnNextPage } from "./notice.js";
import { markActedOn } from "./patch.js";
import { newActionId, parseJson, Refusal, send, settleAction, withQuery } from "./requests.js";
import { showSecret } from "./small_controls.js";

// The answer to a change that is known to have happened, although its own answer was lost.
const LOST_ANSWER = { wasLost: true };
// The statuses with which a change can be refused because it has just been made.
const REFUSALS_OF_REPEATS = [404, 409, 412];

function typedName(form) {
  return form.querySelector("[data-names-subject]")?.value.trim() ?? "";
}

// Names what a form acts on, and in which workspace.
function subjectOf(form) {
  const workspaceField = form.querySelector("[name=workspace_id], [name=workspaceId]");
  const workspace = workspaceField
    ? workspaceField.value || "all workspaces"
    : form.dataset.workspace;
  const role = form.querySelector("[name=role]")?.value;
  const words = [
    form.dataset.subject,
    typedName(form),
    role && `as ${role}`,
    workspace && `in ${workspace}`,
  ];
  return words.filter(Boolean).join(" ");
}

// Returns the request that the person has agreed to, or null if they cancel.
async function prepare(form, button, subject) {
  const [method, template] = form.dataset.action.split(" ");
  const { body, query, trialQuery } = readFields(form, button);
  const route = template.replace(/\{(\w+)\}/g, (_, name) => {
    const value = body[name];
    delete body[name];
    return encodeURIComponent(value);
  });
  if ("sendsChanges" in form.dataset && Object.keys(body).length === 0) {
    throw new FieldError("Nothing has been changed, so there is nothing to save.");
  }
  const headers = { "x-action-id": newActionId() };
  if (form.dataset.tag) headers["if-match"] = form.dataset.tag;

  if (form.dataset.question) {
    let trial = null;
    if (form.dataset.trial) {
      trial = send(withQuery(form.dataset.trial, { ...query, ...trialQuery }), {
        method: "POST",
        body,
      });
    }
    const answers = await confirmAction({ form, button, subject, trial });
    if (!answers) return null;
    Object.assign("reasonInBody" in form.dataset ? body : query, answers);
  }
  return { url: withQuery(`/v1/admin/${route}`, query), method, headers, body };
}

// Returns the API's answer if the change was made. Otherwise it throws an error that says why not.
async function carryOut(form, request, subject) {
  const actionId = request.headers["x-action-id"];
  try {
    const answer = parseJson(await send(request.url, request));
    if (answer) return answer;
  } catch (refusal) {
    // A browser or a proxy may have sent it twice, and this may answer the second time.
    const mayBeRepeat = REFUSALS_OF_REPEATS.includes(refusal.status);
    if (mayBeRepeat && (await settleAction(actionId))) return LOST_ANSWER;
    throw refusal;
  }
  if ("isTest" in form.dataset) {
    throw new Error(
      "Flightdeck did not answer. The list of deliveries will show whether it was sent.",
    );
  }

  const waiting = "Flightdeck did not answer, so it is not known yet whether this happened.";
  say(`${waiting} This page keeps asking, and will tell you.`, "warn", subject);
  const happened = await settleAction(actionId);
  if (happened) return LOST_ANSWER;
  if (happened === null) throw new Error(`${waiting} Reload the page to see.`);
  throw new Error("This did not happen, because it failed on its way. It is safe to try again.");
}

// Returns the text and the tone of the notice about a change that was made.
function describeSuccess(form, done, answer) {
  if ("isTest" in form.dataset && answer.lastError) {
    return [`Not delivered: ${answer.lastError}`, "bad"];
  }
  const sentences = [done];
  const missing = [...(answer.unconfirmed ?? []), ...(answer.silent ?? [])];
  const notes = answer.notes ?? [];
  const hasLostSecret =
    answer.wasLost && form.parentElement.querySelector(":scope > [data-secret]");
  if (answer.wasLost) sentences.push("Its answer was lost on the way, but it did happen.");
  if (hasLostSecret) {
    sentences.push("The secret was in that answer, so remove this one and make another.");
  }
  if (answer.confirmed?.length > 0) sentences.push(`Confirmed by ${answer.confirmed.join(", ")}.`);
  if (missing.length > 0) sentences.push(`Not confirmed by ${missing.join(", ")}.`);
  sentences.push(...notes.map((note) => `\nNote: ${note}.`));

  const hasCaveats = hasLostSecret || missing.length > 0 || notes.length > 0;
  return [sentences.join(" "), hasCaveats ? "warn" : "good"];
}

// Returns whether another page is being opened.
function showSuccess(form, button, subject, answer) {
  if (answer.authorizationUrl) {
    location.assign(answer.authorizationUrl);
    return false;
  }

  // An approval that needs several people stays in the queue after one has agreed. If the answer
  // was lost, only the page that is read next can tell.
  const mayStillWait = "needsVotes" in form.dataset && (answer.status ?? "pending") === "pending";
  const done = mayStillWait ? "Your vote is counted." : (button.dataset.done ?? form.dataset.done);
  const [text, tone] = describeSuccess(form, done, answer);
  if (form.dataset.then) {
    dropDraft(form);
    sayOnNextPage(text, tone, subject);
    location.assign(form.dataset.then.replace("{name}", encodeURIComponent(typedName(form))));
    return true;
  }

  const row = form.closest("[data-row]");
  if (button.dataset.outcome && !mayStillWait) markFinished(row, button.dataset.outcome);
  markActedOn(row ?? form);
  say(text, tone, subject);
  const secret = answer.secret ?? answer.token;
  if (secret) showSecret(form, secret);
  return false;
}

async function showFailure(form, subject, error) {
  const isEditor = form.querySelector("[data-error]") !== null;
  if (error.status === 412 && isEditor) {
    const advice = await mergeWithLatest(form);
    showError(form, `${asSentence(error.message)} ${advice}`, null);
    dismiss();
    return;
  }

  const isAboutInput = error instanceof FieldError || error instanceof Refusal;
  const message = asSentence(error.message);
  const field = error.field ?? fieldNamedIn(form, error.message);
  // A notice about an earlier action would contradict the error, and could cover it.
  if (isAboutInput && showError(form, message, field)) dismiss();
  else say(message, "bad", subject);
}

// The API's messages begin in lower case, and have no full stop.
function asSentence(apiMessage) {
  const message = apiMessage.replace(/^the JSON body is invalid: /, "");
  const sentence = message[0].toUpperCase() + message.slice(1);
  return /[.?!]$/.test(sentence) || sentence.includes("\n") ? sentence : `${sentence}.`;
}

export async function act(form, submitter) {
  if (form.ariaBusy || form.inert) return;
  const button = submitter ?? form.querySelector("button:not([type])");
  const row = form.closest("[data-row]");
  const subject = subjectOf(form);
  let isLeaving = false;
  let failure = null;

  // While it is busy, a form cannot be sent again, and no refresh changes it.
  form.ariaBusy = "true";
  clearErrors(form);
  try {
    const request = await prepare(form, button, subject);
    if (!request) return;
    const answer = await carryOut(form, request, subject);
    isLeaving = showSuccess(form, button, subject, answer);
  } catch (error) {
    failure = error;
  } finally {
    if (!isLeaving) form.ariaBusy = null;
  }
  if (isLeaving) return;

  if (failure) await showFailure(form, subject, failure);
  else form.reset();
  // The page is read again even after a failure, since someone else may have acted first.
  await refreshAfterAction(row);
}
