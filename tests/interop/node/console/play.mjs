// Plays one scenario in the console, behind nginx. If it fails, the process ends with status 1.

import assert from "node:assert/strict";
import { parseArgs } from "node:util";
import { openPage, watchForProblems } from "../chromium.mjs";
import { Deployment } from "../deployment.mjs";
import * as admin from "./admin.mjs";
import * as everyPage from "./every_page.mjs";
import * as onCall from "./on_call.mjs";
import { Person } from "./person.mjs";
import { startProxy } from "./proxy.mjs";
import * as reviewer from "./reviewer.mjs";
import * as slowStart from "./slow_start.mjs";
import * as steadyQueue from "./steady_queue.mjs";
import * as steadySessions from "./steady_sessions.mjs";
import { startTraffic } from "./traffic.mjs";

const text = { type: "string" };
const { values: args } = parseArgs({
  options: {
    scenario: text,
    chromium: text,
    flightdeck: text,
    token: text,
    gateway: text,
    key: text,
    upstream: text,
    phone: { type: "boolean" },
  },
});
// Calls keep arriving during these. The others count rows, or send traffic of their own.
const busy = { ...onCall, ...reviewer, ...admin };
const scenario = { ...busy, ...everyPage, ...slowStart, ...steadyQueue, ...steadySessions }[args.scenario];
assert(scenario, `there is no scenario ${args.scenario}`);

const deployment = new Deployment(args);
const proxy = await startProxy({ flightdeck: args.flightdeck });
const traffic = args.scenario in busy ? startTraffic(deployment, { perSecond: 3 }) : null;
const { browser, page } = await openPage({ executablePath: args.chromium, isPhone: args.phone });
const problems = watchForProblems(page);
const person = new Person({ page, isPhone: args.phone, flightdeck: proxy.url });
try {
  await person.signIn(args.token);
  await scenario(person, deployment, { proxy, traffic });
  await traffic?.stop();
  assert.deepEqual(problems, []);
} catch (error) {
  console.error(error, problems, page.url(), (await page.locator("body").innerText()).slice(0, 6000));
  process.exitCode = 1;
}
await browser.close();
await proxy.stop();
// Held calls would keep the process alive.
process.exit();
