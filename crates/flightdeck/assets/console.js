// Starts the console's script.

import { recall, send } from "./forms.js";
import { updateList } from "./lists.js";
import { dismiss } from "./notice.js";
import { changePage, guardPresses } from "./presses.js";
import { keepFresh } from "./refresh.js";
import { showTimes } from "./times.js";

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  send(event.target, event.submitter);
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-filter] select")) target.form.submit();
  if (target.name === "id") recall(target);
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-update]")) {
    changePage(() => updateList(target.closest("[data-list]")));
  }
  if (target.matches("#dismiss")) dismiss();
});

showTimes(document);
setInterval(() => changePage(() => showTimes(document)), 1000);
guardPresses();
keepFresh();
