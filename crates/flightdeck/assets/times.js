// Counts down to an approval's expiry. Every other time is exact, and in UTC. Pointing at one shows
// it in the reader's own zone.

import { changePage } from "./presses.js";

// Returns a distance such as "in 4:05" or "in 26:04:05". It stops at zero.
function countdownText(date) {
  const left = Math.max(Math.round((date - Date.now()) / 1000), 0);
  const twoDigits = (number) => String(number).padStart(2, "0");
  const hours = Math.floor(left / 3600);
  const minutes = Math.floor(left / 60) % 60;
  const seconds = twoDigits(left % 60);
  return hours > 0 ? `in ${hours}:${twoDigits(minutes)}:${seconds}` : `in ${minutes}:${seconds}`;
}

function showCountdowns(page) {
  for (const time of page.querySelectorAll("time[data-countdown]")) {
    time.firstChild.nodeValue = countdownText(new Date(time.dateTime));
  }
}

export function showTimes(page) {
  showCountdowns(page);
  for (const time of page.querySelectorAll("time:not([title])")) {
    time.title = new Date(time.dateTime).toString();
  }
}

export function startTimes() {
  showTimes(document);
  setInterval(() => {
    // A page that is out of date must not look live.
    if (!document.body.hasAttribute("data-stale")) changePage(() => showCountdowns(document));
  }, 1000);
}
