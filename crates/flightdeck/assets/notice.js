// The notice that says what an action did, and to what.

import { changePage, settleButtons } from "./presses.js";

const notice = document.querySelector("#notice");
const dismissButton = document.querySelector("#dismiss");

// Shows the notice. `subject` names what was acted on. It holds users' text, so it gets a line of
// its own, as plain text.
export function say(text, tone, subject = "") {
  const subjectLine = document.createElement("b");
  subjectLine.textContent = subject;
  changePage(() => {
    notice.className = `notice ${tone}`;
    notice.replaceChildren(text, subjectLine);
    dismissButton.hidden = false;
  });
}

export function dismiss() {
  notice.className = "";
  notice.replaceChildren();
  dismissButton.hidden = true;
  // The notice may have covered a button.
  settleButtons();
}
