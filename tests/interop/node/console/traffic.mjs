// Keeps calls arriving during a scenario, because a console in use is never looked at in a quiet moment.

import assert from "node:assert/strict";
import { setTimeout as pause } from "node:timers/promises";
import { eventually } from "../deployment.mjs";

// None is held or denied by the test deployment, and its server answers each at once.
const TOOLS = ["find_customer", "read_invoice", "list_orders", "search_notes", "get_balance", "read_ticket"];
// A session is replaced after this many calls, which keeps it under the loop rule for calls per minute.
const CALLS_PER_SESSION = 20;

// Shared by every run of traffic in this process, so that no run repeats the calls of another.
let sessionsOpened = 0;

// Yields calls for ever, from `sessions` sessions in turn. No two have the same arguments.
function* variedCalls(sessions) {
  for (;;) {
    const numbers = Array.from({ length: sessions }, () => ++sessionsOpened);
    for (let step = 0; step < CALLS_PER_SESSION; step++) {
      for (const number of numbers) {
        const tool = TOOLS[(number + step) % TOOLS.length];
        yield { session: `background-${number}`, tool, args: { record: `R-${number}-${step}` } };
      }
    }
  }
}

// Sends calls through a `Deployment`, one at a time, until `stop()` or until `limit` have been sent.
// A call that fails ends the traffic and fails `flows()` and `stop()`, so that it never dries up unnoticed.
export function startTraffic(deployment, { perSecond = 4, sessions = 3, limit = 1000 } = {}) {
  let answered = 0;
  let isStopped = false;
  let failure;

  async function run() {
    for (const { session, tool, args } of variedCalls(sessions)) {
      if (isStopped || answered >= limit) return;
      // This sets the rate. It waits for nothing.
      const turn = pause(1000 / perSecond);
      const response = await deployment.send(session, tool, args);
      const answer = await response.text();
      assert(response.ok, `${tool} in ${session} was answered ${response.status}: ${answer}`);
      answered++;
      await turn;
    }
  }
  const running = run().catch((error) => {
    failure = error;
  });

  return {
    // Waits until `count` more calls have been answered.
    async flows(count = 1) {
      const goal = answered + count;
      await eventually(`${count} more background calls`, () => failure || answered >= goal);
      assert.ifError(failure);
    },
    // Waits for the call under way, and returns how many were answered in all.
    async stop() {
      isStopped = true;
      await running;
      assert.ifError(failure);
      return answered;
    },
  };
}
