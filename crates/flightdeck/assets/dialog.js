// Asks before an action. It names the target and the workspace, takes a reason, and shows a trial.

import { readFields } from "./fields.js";
import { settleButtons } from "./presses.js";

function dialogPart(id) {
  return document.getElementById(id);
}

// Shows the trial when it arrives. Until then nothing can be confirmed.
async function showTrial(trial, isStillOpen) {
  const confirmButton = dialogPart("confirm");
  confirmButton.disabled = true;
  dialogPart("trial").textContent = "Trying it on recent calls…";
  const html = await trial;
  if (!isStillOpen()) return;

  // Flightdeck has rendered this, with users' text escaped.
  if (html) dialogPart("trial").innerHTML = html;
  else dialogPart("trial").textContent = "Flightdeck did not answer, so this has not been tried.";
  const hasDoubts = !html || dialogPart("trial").querySelector("[data-warning]");
  confirmButton.textContent = hasDoubts ? "Save anyway" : "Save";
  confirmButton.className = hasDoubts ? "danger" : "primary";
  confirmButton.disabled = false;
  settleButtons();
}

// Returns what the person has given in the dialog, or null if they cancel. `trial` is a promise of
// HTML, if there is one. If that fails, the dialog closes and this throws the same error.
export async function confirmAction({ form, button, subject, trial }) {
  const dialog = dialogPart("confirmation");
  const answers = dialog.querySelector("form");
  const { question, consequence, stopsFor } = form.dataset;
  answers.reset();
  answers.elements.ttlSeconds.value = stopsFor;
  dialogPart("stop-options").hidden = !stopsFor;
  dialogPart("question").textContent = question;
  dialogPart("target").textContent = subject;
  dialogPart("consequence").textContent = consequence ?? "";
  dialogPart("trial").replaceChildren();
  dialogPart("confirm").textContent = trial ? "Save" : button.textContent;
  dialogPart("confirm").className = button.matches(".danger") ? "grave" : "primary";
  dialogPart("confirm").disabled = false;
  dialogPart("cancel").onclick = () => dialog.close();

  let isOpen = true;
  const ending = new Promise((resolve, reject) => {
    dialog.onclose = resolve;
    if (trial) showTrial(trial, () => isOpen).catch(reject);
  });
  dialog.returnValue = "";
  dialog.showModal();
  // The second half of a double click must not confirm.
  settleButtons();
  try {
    await ending;
  } finally {
    isOpen = false;
    if (dialog.open) dialog.close();
  }
  settleButtons();
  return dialog.returnValue === "confirm" ? readFields(answers).body : null;
}
