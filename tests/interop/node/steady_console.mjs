// Runs one scenario in which a button of the console could end up over another target.
// A scenario that fails ends the process with status 1.

import assert from "node:assert/strict";
import { parseArgs } from "node:util";
import { openPage, watchForProblems } from "./chromium.mjs";
import { Deployment } from "./deployment.mjs";
import { Person } from "./person.mjs";
import * as queue from "./steady_queue.mjs";
import * as sessions from "./steady_sessions.mjs";
import * as settings from "./steady_settings.mjs";

const text = { type: "string" };
const { values: args } = parseArgs({
  options: {
    scenario: text,
    chromium: text,
    flightdeck: text,
    token: text,
    gateway: text,
    key: text,
    phone: { type: "boolean" },
  },
});
const scenario = { ...queue, ...sessions, ...settings }[args.scenario];
assert(scenario, `there is no scenario ${args.scenario}`);

const { browser, page } = await openPage({ executablePath: args.chromium, isPhone: args.phone });
const problems = watchForProblems(page);
const person = new Person({ page, isPhone: args.phone, flightdeck: args.flightdeck });
try {
  await person.signIn(args.token);
  await scenario(person, new Deployment(args));
  assert.deepEqual(problems, []);
} catch (error) {
  console.error(error, problems, await page.locator("body").innerText());
  process.exitCode = 1;
}
await browser.close();
// Held calls would keep the process alive.
process.exit();
