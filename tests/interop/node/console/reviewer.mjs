// What a reviewer does: read a held call, decide it, and see what became of it.

import assert from "node:assert/strict";
import { assertAccessible } from "./accessibility.mjs";

export async function keepsPlace(person, arrestor) {
  const body = Array.from({ length: 60 }, (_, index) => `Line ${index}`).join("\n");
  await arrestor.hold("refund_read", { args: { body } });
  const other = await arrestor.hold("refund_other");
  await arrestor.hold("refund_third");
  await person.open("/approvals");
  const card = person.row("refund_read");
  const value = card.locator(".value");
  const reason = card.getByLabel("Reason");

  // No line can be out of sight above the buttons, so the page itself scrolls.
  assert(await value.evaluate((element) => element.scrollHeight <= element.clientHeight));
  await reason.fill("half a thou");
  const scrolled = await person.page.evaluate(() => scrollY);
  assert(scrolled > 0);
  await arrestor.decide(other, "deny");
  await person.sees("Denied by owner", person.row("refund_other"));
  assert.equal(await person.page.evaluate(() => scrollY), scrolled);
  await person.page.keyboard.type("ght");

  await card.getByRole("link", { name: "run-refund_read" }).selectText();
  await arrestor.hold("refund_new");
  await person.sees("refund_new");
  assert.equal(await person.page.evaluate(() => getSelection().toString()), "run-refund_read");

  await person.taps(person.button("Approve", "refund_third"));
  await person.sees("ran", person.row("refund_third").locator(".state"));
  assert.equal(await reason.inputValue(), "half a thought");
}

export async function seesEndings(person, arrestor) {
  for (let number = 1; number <= 21; number++) await arrestor.hold(`refund_${number}`);
  await person.open("/approvals");
  await person.follows("Next page");
  await person.row("refund_21").getByLabel("Reason").fill("too much");
  await person.taps(person.button("Deny", "refund_21"));
  await person.sees("20 still do elsewhere");
  assert.equal(await person.page.getByText("Nothing waits").count(), 0);

  // The newest call has the least time, so it comes first.
  await arrestor.configure({ "approval.timeout-seconds": 100 });
  await arrestor.hold("refund_urgent");
  await person.follows("Show all that wait");
  await person.sees("refund_urgent", person.page.locator("article").first());

  await arrestor.configure({ "approval.timeout-seconds": 1, "approval.default-action": "approve" });
  await arrestor.hold("refund_unattended");
  await person.follows("History");
  await person.sees("Timed out, and approved by default", person.row("refund_unattended"));
  await person.sees(/^ran$/, person.row("refund_unattended"));
  await person.sees("Denied by owner: too much", person.row("refund_21"));
  await person.sees("did not run", person.row("refund_21"));
  await person.follows("refund_unattended");
  await person.follows("The call's page");
  await person.sees("success");

  // A call that was told to ask again says how its approval has ended since.
  await arrestor.configure({ "approval.timeout-seconds": 100, "approval.max-hold-seconds": 0 });
  await arrestor.decide(await arrestor.hold("refund_late", { args: { amount: 7 } }), "deny");
  await person.open("/session?session_id=run-refund_late");
  await person.sees("The approval is now denied");
  await person.open("/approvals/history");
  await person.sees("amount: 7", person.row("refund_late"));
}

// Returns how far from the left of the screen a word begins.
function leftOf(element, word) {
  return element.evaluate((it, wanted) => {
    const start = it.firstChild.data.indexOf(wanted);
    const range = new Range();
    range.setStart(it.firstChild, start);
    range.setEnd(it.firstChild, start + wanted.length);
    return range.getBoundingClientRect().left;
  }, word);
}

export async function readsArguments(person, arrestor) {
  const args = {
    hebrew: "שלום עולם",
    persian: "می\u200cخواهم",
    emoji: "👩\u200d💻",
    body: "Dear customer,\n\nYour refund is on its way.",
    payee: "invoice\u202efdp.exe",
  };
  await arrestor.hold("refund_text", { args });
  await arrestor.hold("refund_huge", {
    args: { attachment: `${"x ".repeat(1_000_000)}THE END`, amount: 9000 },
  });
  const page = await person.open("/approvals");
  assert((await page.body()).length < 50_000);

  const values = person.row("refund_text").locator(".value > div");
  const expected = [args.hebrew, args.persian, args.emoji, args.body, "invoice[U+202E]fdp.exe"];
  assert.deepEqual(await values.allInnerTexts(), expected);
  assert.deepEqual(await person.page.locator("mark").allInnerTexts(), ["[U+202E]"]);
  assert((await leftOf(values.first(), "שלום")) > (await leftOf(values.first(), "עולם")));

  // The long argument hides neither the amount after it, nor that it is cut.
  await person.sees("9000", person.row("refund_huge"));
  await person.sees("Cut here, with 2.0 MB more", person.row("refund_huge"));
  await assertAccessible(person.page);
  await person.follows("Load everything");
  await person.page.waitForFunction(() => document.querySelector(".whole")?.textContent.includes("THE END"));
}
