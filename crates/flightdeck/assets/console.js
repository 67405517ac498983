// Starts the console's script.

import { act } from "./actions.js";
import { trackDrafts } from "./drafts.js";
import { announceEarlyInput } from "./fields.js";
import { startLists } from "./lists.js";
import { isOwnFormat, keepLive } from "./live.js";
import { startNotice } from "./notice.js";
import { guardPresses } from "./presses.js";
import { startSmallControls } from "./small_controls.js";
import { startTimes } from "./times.js";

// On a phone, the menu is wider than the screen. One that the person has scrolled stays as it is.
function showMenuEntry() {
  const entry = document.querySelector("nav [aria-current=page]");
  const menu = entry?.parentElement;
  if (menu?.scrollLeft === 0) menu.scrollLeft = entry.offsetLeft - innerWidth / 3;
}

function start() {
  document.querySelector("#not-started").remove();
  // The address then names the page's workspace, so a reload cannot land in another.
  const address = document.querySelector("link[rel=canonical]").href;
  history.replaceState(null, "", address + location.hash);
  showMenuEntry();

  document.addEventListener("submit", (event) => {
    if (!event.target.dataset.action) return;
    event.preventDefault();
    act(event.target, event.submitter);
  });

  // A form that led to another page stays busy, and Back may bring the page back as it was left.
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted && document.querySelector("form[aria-busy]")) location.reload();
  });

  trackDrafts();
  guardPresses();
  startLists();
  startNotice();
  startSmallControls();
  startTimes();
  announceEarlyInput();
  keepLive();
}

if (isOwnFormat(document)) start();
