// Scenarios in the approval queue.

import assert from "node:assert/strict";

const MARKUP = "<img src=x onerror=alert(1)>\"'{action}";

// The queue lists the soonest to expire first, which is in this order.
async function openQueue(person, arrestor, tools) {
  const approvals = [];
  for (const tool of tools) approvals.push(await arrestor.hold(tool));
  await person.open("/approvals");
  return approvals;
}

export async function newCall(person, arrestor) {
  await arrestor.hold("refund_small", { session: MARKUP, args: { amount: 3 } });
  await person.open("/approvals");
  const spot = await person.aim(person.button("Approve", "refund_small"));
  await person.seesNothingMove(async () => {
    await arrestor.hold("refund_large", { session: MARKUP, args: { amount: 9000 } });
    await person.sees("refund_large");
    await person.press(spot);
    await person.sees("Decided.");
    assert.deepEqual(await arrestor.approvedTools(), ["refund_small"]);
    await person.readsNotice("approved", `refund_small (amount: 3) on crm, session ${MARKUP} in acme`);
    await person.sees("Approved by owner", person.row("refund_small"));
  });
  await person.sees("1 new at the end · 1 finished");
}

export async function approveTwice(person, arrestor) {
  await openQueue(person, arrestor, ["refund_a", "refund_b", "refund_c", "refund_d"]);
  // With a notice already shown, only a card that left could bring the next one to the same spot.
  await person.press(await person.aim(person.button("Deny", "refund_d")));
  await person.sees("Decided.");
  const spot = await person.aim(person.button("Approve", "refund_a"));
  await person.pressTwice(spot);
  await person.waitsForRefresh();
  await person.press(spot);
  await person.waitsForRefresh();
  assert.deepEqual(await arrestor.approvedTools(), ["refund_a"]);
  assert.equal(person.sent.length, 2);

  // Finished cards go when the person asks, and a draft in another card stays.
  await person.row("refund_c").getByLabel("Reason").fill("a draft");
  await person.pressTwice(await person.aim(person.button("Update list")));
  await person.row("refund_a").waitFor({ state: "detached" });
  assert.equal(await person.row("refund_c").getByLabel("Reason").inputValue(), "a draft");
  assert.equal(person.sent.length, 2);
}

export async function endedElsewhere(person, arrestor) {
  await arrestor.hold("refund_read");
  const denied = await arrestor.hold("refund_denied");
  await arrestor.hold("refund_voided");
  await arrestor.configure({ "approval.timeout-seconds": 8 });
  await arrestor.hold("refund_expired");
  await person.open("/approvals");
  const spot = await person.aim(person.button("Approve", "refund_read"));
  await person.seesNothingMove(async () => {
    await arrestor.decide(denied, "deny", `${MARKUP} ${"far too much ".repeat(60)}`);
    await arrestor.kill("run-refund_voided");
    await person.sees(`Denied by owner: ${MARKUP}`, person.row("refund_denied"));
    await person.sees("Voided by owner: the session was killed", person.row("refund_voided"));
    await person.sees("Timed out, and denied by default", person.row("refund_expired"));
  });
  assert.equal(await person.button("Approve").count(), 1);
  await person.press(spot);
  await person.readsNotice("approved", "refund_read");
  assert.deepEqual(await arrestor.approvedTools(), ["refund_read"]);
}

export async function lostRace(person, arrestor) {
  const [first] = await openQueue(person, arrestor, ["refund_a", "refund_b"]);
  const spot = await person.aim(person.button("Approve", "refund_a"));
  await person.page.route(/resolve/, async (route) => {
    await arrestor.decide(first, "deny", "quicker");
    await route.continue();
  });
  await person.seesNothingMove(async () => {
    await person.press(spot);
    await person.readsNotice("already denied", "refund_a on crm");
    await person.sees("Denied by owner: quicker", person.row("refund_a"));
  });
}

export async function keyboard(person, arrestor) {
  await openQueue(person, arrestor, ["refund_a", "refund_b"]);
  const { keyboard } = person.page;
  const approve = person.button("Approve", "refund_a");
  await person.aim(approve);
  await approve.focus();
  await arrestor.hold("refund_new");
  await person.sees("refund_new");

  // Each `down` without an `up` is a repeat of the held key.
  await keyboard.down("Enter");
  await keyboard.down("Enter");
  await person.sees("Decided.");
  await keyboard.down("Enter");
  await keyboard.up("Enter");
  await keyboard.press("Enter");
  await person.sees("Approved by owner");
  assert.equal(await person.row("refund_a").and(person.page.locator(":focus")).count(), 1);
  assert.deepEqual(await arrestor.approvedTools(), ["refund_a"]);
  assert.equal(person.sent.length, 1);
}

export async function slowAnswer(person, arrestor) {
  await openQueue(person, arrestor, ["refund_a", "refund_b"]);
  const deny = await person.aim(person.button("Deny", "refund_a"));
  const approve = await person.aim(person.button("Approve", "refund_a"));
  const decision = await person.delaysAnswer(/resolve/);
  await person.seesNothingMove(async () => {
    await person.press(approve);
    await decision.answered;
    await person.waitsForRefresh();
    await person.press(approve);
    await person.press(deny);
    decision.release();
    await person.sees("Decided.");
  });
  assert.equal(person.sent.length, 1);
  await person.sees("Approved by owner", person.row("refund_a"));
}

export async function lateRefresh(person, arrestor) {
  await openQueue(person, arrestor, ["refund_a", "refund_b"]);
  const spot = await person.aim(person.button("Approve", "refund_a"));
  const refresh = await person.delaysAnswer(person.page.url());
  await refresh.answered;
  await person.press(spot);
  await person.sees("Decided.");
  await person.page.mouse.move(0, 0);

  // The next refresh starts once the late one has been dealt with. It is held back, so it cannot repair anything.
  await person.page.getByTitle("Pending").filter({ hasText: "1" }).waitFor();
  const next = await person.delaysAnswer(person.page.url());
  refresh.release();
  await next.answered;
  assert.equal(await person.button("Approve", "refund_a").count(), 0);
  await person.sees("Approved by owner", person.row("refund_a"));
}

export async function bannerAndBadge(person, arrestor) {
  await person.open("/approvals");
  await person.seesNothingMove(async () => {
    await arrestor.hold("refund_a");
    await person.page.getByTitle("Pending").waitFor();
    await person.sees("refund_a");
  });
  await person.seesNothingMove(async () => {
    await person.page.route(person.page.url(), (route) => route.fulfill({ status: 502 }));
    await person.sees("may be out of date");
    await person.page.unrouteAll();
    await person.page.locator("#stale").waitFor({ state: "hidden" });
  });
}

export async function fullPage(person, arrestor) {
  const tools = Array.from({ length: 21 }, (_, index) => `refund_${index + 1}`);
  await openQueue(person, arrestor, tools);
  const spot = await person.aim(person.button("Approve", "refund_20"));

  // The new call pushes the card that is being read off the server's first page, but it is still open.
  await arrestor.configure({ "approval.timeout-seconds": 100 });
  await person.seesNothingMove(async () => {
    await arrestor.hold("refund_new");
    await person.page.getByTitle("Pending").filter({ hasText: "22" }).waitFor();
    await person.press(spot);
    await person.sees("Decided.");
    assert.deepEqual(await arrestor.approvedTools(), ["refund_20"]);
    await person.sees("1 more to show · 1 finished");
  });
  await person.page.getByRole("link", { name: "Next page" }).click();
  await person.sees("refund_21");
  assert.equal(await person.page.locator("article").count(), 1);
}
