// What an engineer on call does: find a session, see why it is refused, and stop it.

import assert from "node:assert/strict";
import { eventually } from "../deployment.mjs";
import { assertAccessible } from "./accessibility.mjs";

export async function staysLive(person, arrestor) {
  await arrestor.call("run", "first_tool");
  await person.open("/session?workspace_id=acme&session_id=run");
  await person.taps(person.page.getByText("Tool calls"));
  await person.taps(person.button("Kill session"));
  await person.cancels();
  assert.match(await person.downloads("Export JSON"), /first_tool/);
  await arrestor.call("run", "second_tool");
  await person.sees("second_tool");
  assert.deepEqual(person.sent, []);

  // An open row holds the list still, and the list says so.
  await person.taps(person.row("first_tool").locator("summary"));
  await arrestor.call("run", "third_tool");
  await person.sees("Paused while you read · 1 more to show");
  assert.equal(await person.row("third_tool").count(), 0);
  await person.taps(person.button("Update list"));
  await person.sees("third_tool");
  await person.sees("Call id", person.row("first_tool"));

  const [call] = await arrestor.list("calls?search=first_tool");
  await person.page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await person.taps(person.button("Copy the call id", "first_tool"));
  await person.page.locator("[data-copied]").waitFor();
  assert.equal(await person.page.evaluate(() => navigator.clipboard.readText()), call.id);
  await person.sees(call.timestamp.slice(11, 19), person.row("first_tool"));
}

export async function searches(person, arrestor) {
  await arrestor.call("Triage-7F3A");
  await arrestor.call("other", "fail");
  await person.open("/sessions");
  await person.field("Search").fill("7f3");
  await person.field("Search").press("Enter");
  await person.page.waitForURL(/search=7f3/);
  await person.sees("Triage-7F3A");
  assert.equal(await person.page.locator("tbody tr").count(), 1);
  assert.equal(await person.button("Kill this id").count(), 0);
  assert.deepEqual(person.sent, []);

  await person.follows("Calls");
  await person.page.getByLabel("Outcome").selectOption("Any failure");
  await person.taps(person.button("Apply"));
  await person.page.waitForURL(/outcome=error/);
  await person.sees("error", person.row("fail"));
  assert.equal(await person.page.locator(".line").count(), 1);

  // After Back, the controls match the list again.
  await person.page.goBack();
  await person.sees("background-");
  assert.equal(await person.page.getByLabel("Outcome").inputValue(), "");
}

export async function killsById(person, arrestor) {
  await arrestor.call("real-run");
  await person.open("/sessions?workspace_id=globex&search=real-run");
  await person.sees("Workspace acme has one");

  await person.open("/sessions?search=never%2Fseen%3F");
  await person.page.getByLabel("In workspace").selectOption("acme");
  await person.taps(person.button("Kill this id"));
  await person.confirms({ words: ["has made no call?", "Session never/seen? in acme"], reason: "expected" });
  await person.readsNotice("no call of it was on record", "Confirmed by g1");
  assert.equal((await arrestor.send("never/seen?", "lookup", {})).status, 403);
  const [kill] = await arrestor.list("audit/events?type=AGENT_SESSION_KILLED");
  assert.equal(kill.summary, "Killed session never/seen?: expected");
}

export async function explainsLoop(person, arrestor) {
  const rule = { id: "no-deletes", tools: "delete", action: "deny", message: "Open a ticket" };
  await arrestor.admin("POST", "workspaces/acme/policies", rule);
  await arrestor.configure({ "pii.action": "block" });
  const { secret } = await arrestor.admin("POST", "workspaces/acme/keys", { name: "triage" });
  const send = (tool, args) => arrestor.send("stuck", tool, args, secret);
  await send("delete", {});
  await send("reverse", { reversed: "moc.elpmaxe@mas" });
  send("refund", {}).catch(() => null);
  await eventually("the refund to be held", async () => (await arrestor.list("approvals")).length > 0);
  for (let count = 0; count < 40; count++) await send("lookup", { invoice: 1042 });

  await person.open("/");
  await person.taps(person.page.locator("#problems").getByRole("link", { name: "stuck" }));
  const loop = person.page.locator(".loop");
  for (const words of ["40 calls in a loop", "36 refused", "The arguments were the same"]) {
    await person.sees(words, loop);
  }
  await person.sees("answer blocked", person.row("reverse"));
  await person.sees("It waits for approval", person.row("refund"));
  await person.taps(person.row("delete").locator("summary"));
  await person.sees("policy no-deletes", person.row("delete").locator("dl"));
  await person.sees("Open a ticket", person.row("delete").locator("dl"));

  await person.taps(loop.locator("> summary"));
  const firstRefusal = loop.locator(".line").nth(4);
  await person.taps(firstRefusal.locator("summary"));
  await person.sees("agentic.loop-detection.repetition-threshold", firstRefusal);
  await person.sees("The same as in 4 earlier calls", firstRefusal);
  await assertAccessible(person.page);
  const { timeline } = JSON.parse(await person.downloads("Export JSON"));
  assert.equal(
    timeline.reduce((sum, row) => sum + (row.count ?? 1), 0),
    43,
  );

  await person.taps(person.button("Pause caller"));
  await person.dialog().getByLabel("Message").fill("Ask <b>payments</b>");
  await assertAccessible(person.page);
  await person.confirms({ words: ["Caller triage in acme"], reason: "looping" });
  await person.readsNotice("Paused.", "Confirmed by g1");
  assert.match(await (await arrestor.send("fresh", "lookup", {}, secret)).text(), /Ask <b>payments/);
  await person.follows("Callers");
  await person.sees("looping. It is told “Ask <b>payments</b>”", person.row("triage"));
  await person.does("Resume", "triage");
  await person.sees("active", person.row("triage"));
}

export async function survivesOutage(person, arrestor, { proxy }) {
  await arrestor.call("run");
  await person.open("/session?workspace_id=acme&session_id=run");
  const banner = person.page.locator("#stale");
  proxy.stall();
  await person.sees("may be out of date", banner);

  // nginx answers the kill with its own 502 page, and Flightdeck never sees it.
  proxy.refuse();
  await person.does("Kill session");
  await person.readsNotice("not known yet whether this happened", "Session run in acme");
  proxy.recover();
  await person.readsNotice("This did not happen");
  await banner.waitFor({ state: "hidden" });
  assert.deepEqual(await arrestor.killedSessions(), []);

  // Flightdeck carries the kill out, and its answer is lost.
  proxy.loseNextAnswer(/^POST .*kill/);
  await person.does("Kill session");
  await person.readsNotice("Killed.", "it did happen");
  assert.deepEqual(await arrestor.killedSessions(), ["run"]);

  // A proxy sends the revival twice, and passes on only the second answer.
  await person.page.route(/revive/, async (route) => {
    await route.fetch();
    await route.continue();
  });
  await person.does("Revive");
  await person.readsNotice("Revived.");
  assert.equal((await arrestor.list("audit/events?type=AGENT_SESSION_REVIVED")).length, 1);
}

export async function givesUpOnSlowAction(person, arrestor, { proxy }) {
  await arrestor.kill("run");
  await person.page.clock.install();
  await person.open("/session?workspace_id=acme&session_id=run");
  const revival = proxy.stallNext(/^POST .*revive/);
  await person.does("Revive");
  await revival.arrived();
  await person.page.clock.fastForward("00:20");
  await person.readsNotice("This did not happen");

  // The request that was held back arrives after all, and must not make that a lie.
  const [, path] = person.sent[0].split("/v1/admin/");
  const headers = { authorization: `Bearer ${arrestor.token}`, "x-action-id": person.actionIds[0] };
  const late = await fetch(`${arrestor.flightdeck}/v1/admin/${path}`, { method: "POST", headers });
  assert.equal(late.status, 409);
  assert.deepEqual(await arrestor.killedSessions(), ["run"]);
}

export async function searchesAudit(person, arrestor) {
  const token = { name: "release-bot", role: "admin", workspaceId: "acme" };
  const bot = Object.create(arrestor);
  bot.token = (await arrestor.admin("POST", "tokens", token)).token;
  await bot.configure({ "approval.timeout-seconds": 60 });
  await arrestor.call("with-tools");
  await arrestor.kill("with-tools");
  await bot.kill("typed");

  await person.open("/audit");
  await person.page.getByLabel("Kind").selectOption("Kills and pauses");
  await person.taps(person.button("Apply"));
  await person.page.waitForURL(/kind=kills/);
  await person.sees("Killed session typed");
  await person.sees("Killed session with-tools");
  assert.equal(await person.page.locator(".line").count(), 2);

  const lastWeek = new Date(Date.now() - 7 * 86_400_000).toISOString().slice(0, 10);
  await person.page.getByLabel("Kind").selectOption("Changes");
  await person.fills({ Actor: "release-bot", "From, in UTC": lastWeek });
  await person.taps(person.button("Apply"));
  await person.sees("Set approval.timeout-seconds to 60");
  const exported = (await person.downloads("Export these events")).trim().split("\n");
  assert.deepEqual(
    exported.map((line) => JSON.parse(line).actor),
    ["token:release-bot"],
  );

  await person.fills({ "To, in UTC": lastWeek });
  await person.taps(person.button("Apply"));
  await person.sees("No event matches.");
}

export async function usesKeyboardAlone(person, arrestor) {
  await arrestor.call("a_session_with_a_long_name");
  await person.open("/sessions");
  const { keyboard } = person.page;
  const hasFocus = (element) => element.evaluate((it) => it === document.activeElement);
  const tabsTo = async (element) => {
    for (let presses = 0; !(await hasFocus(element)); presses++) {
      assert(presses < 60, "Tab never reaches it");
      await keyboard.press("Tab");
    }
  };

  // Arrow keys move through a list of options, and load nothing.
  const state = person.page.getByLabel("State");
  await tabsTo(person.field("Search"));
  await keyboard.type("long_name");
  await tabsTo(state);
  for (let presses = 0; presses < 3; presses++) await keyboard.press("ArrowDown");
  await person.waitsForRefresh();
  assert(await hasFocus(state));
  assert.equal(await state.inputValue(), "running");
  await tabsTo(person.button("Apply"));
  await keyboard.press("Enter");
  await person.page.waitForURL(/state=running/);

  const name = person.page.getByRole("link", { name: "a_session_with_a_long_name" });
  assert((await name.boundingBox()).height < 30, "the name is broken over lines");
  await person.waitsUntilReady(person.button("Kill session"));
  await tabsTo(person.button("Kill session"));
  await keyboard.press("Enter");
  await keyboard.press("Escape");
  assert(await hasFocus(person.button("Kill session")));
  await eventually("the dialog to open again", async () => {
    if (await person.dialog().count()) return true;
    await keyboard.press("Enter");
  });
  await keyboard.type("by keyboard");
  await person.waitsUntilReady(person.page.locator("#confirm"));
  await keyboard.press("Enter");
  await person.readsNotice("Killed.");
  await person.button("Revive").waitFor();
  assert(await hasFocus(person.row("a_session_with_a_long_name")));
  assert.equal((await arrestor.list("sessions?state=killed"))[0].kill.reason, "by keyboard");
}
