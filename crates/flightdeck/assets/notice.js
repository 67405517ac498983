// The notice that says what an action did, and to what.

import { changePage, settleButtons } from "./presses.js";

const NEXT_NOTICE = "arrestor.next-notice";

// Shows the notice. `subject` names what was acted on. It holds users' text, so it gets a line of
// its own, as plain text.
export function say(text, tone, subject = "") {
  const subjectLine = document.createElement("b");
  subjectLine.textContent = subject;
  const notice = document.querySelector("#notice");
  changePage(() => {
    notice.className = `notice ${tone}`;
    notice.replaceChildren(text, subjectLine);
    document.querySelector("#dismiss").hidden = false;
  });
}

export function sayOnNextPage(text, tone, subject) {
  sessionStorage.setItem(NEXT_NOTICE, JSON.stringify([text, tone, subject]));
}

export function dismiss() {
  const notice = document.querySelector("#notice");
  notice.className = "";
  notice.replaceChildren();
  document.querySelector("#dismiss").hidden = true;
  // The notice may have covered a button.
  settleButtons();
}

export function startNotice() {
  document.querySelector("#dismiss").addEventListener("click", dismiss);
  const carried = sessionStorage.getItem(NEXT_NOTICE);
  sessionStorage.removeItem(NEXT_NOTICE);
  if (carried) say(...JSON.parse(carried));
}
