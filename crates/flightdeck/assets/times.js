// Shows each `<time>` as a distance from now.

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };

export function showTimes(page) {
  for (const time of page.querySelectorAll("time")) {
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
