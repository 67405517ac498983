// Shows each `<time>` as a distance from now.

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
// The seconds in each unit, largest first.
const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };

// Returns minutes and seconds, such as "in 4:05". It stops at zero.
function countdownText(seconds) {
  const left = Math.max(seconds, 0);
  const minutes = Math.floor(left / 60);
  const rest = String(left % 60).padStart(2, "0");
  return `in ${minutes}:${rest}`;
}

// Returns a distance in the largest unit that fits, such as "3h ago".
function distanceText(seconds) {
  for (const [unit, size] of Object.entries(UNITS)) {
    if (Math.abs(seconds) >= size) return relative.format(Math.trunc(seconds / size), unit);
  }
  // Negative zero reads "0s ago", where zero would read "in 0s".
  return relative.format(-0, "second");
}

export function showTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = Math.round((date - Date.now()) / 1000);
    const isCountdown = "countdown" in time.dataset;
    time.title = date.toString();
    time.textContent = isCountdown ? countdownText(seconds) : distanceText(seconds);
  }
}
