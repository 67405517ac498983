// On a slow connection a page is shown before its script arrives, and a person begins to use it.

import assert from "node:assert/strict";

// Opens a page, does `steps` while its script is kept back, and waits until the script has started.
async function usesEarly(person, proxy, path, steps) {
  const script = proxy.stallNext(/^GET \/console\.js/);
  await person.page.goto(`${person.flightdeck}${path}`, { waitUntil: "commit" });
  await script.arrived();
  await person.page.locator("#not-started").waitFor({ state: "attached" });
  // A browser shows nothing until it has the styles.
  await person.page.waitForFunction(() => document.styleSheets.length > 0);
  await steps();
  await script.release();
  await person.waitsForScript();
}

export async function filtersEarly(person, _arrestor, { proxy }) {
  const outcome = person.page.getByLabel("Outcome");
  const end = person.page.getByLabel("To, in UTC");
  await usesEarly(person, proxy, "/calls", async () => {
    await outcome.selectOption("Refused");
    await person.page.getByLabel("From, in UTC").fill("2030-01-02T00:00");
    await end.fill("2030-01-01T00:00");
  });
  assert.equal(await outcome.inputValue(), "refused");
  assert.equal(await end.evaluate((field) => field.validationMessage), "This is earlier than the start.");

  // Playwright turns off the browser's cache of whole pages, so this sends the event of a return from it.
  await person.page.evaluate(() => dispatchEvent(new PageTransitionEvent("pageshow", { persisted: true })));
  assert.equal(await outcome.inputValue(), "");
  await outcome.selectOption("Held");
  await person.taps(person.button("Apply"));
  await person.page.waitForURL(/outcome=held/);
}

export async function editsEarly(person, arrestor, { proxy }) {
  const route = "workspaces/acme/policies";
  const shared = { id: "shared", tools: ["delete"], action: "deny" };
  await arrestor.admin("PUT", route, [shared]);
  await person.open("/policies?workspace_id=acme");
  const editor = await person.row("shared").getByRole("link", { name: "Edit" }).getAttribute("href");
  await usesEarly(person, proxy, editor, () => person.fills({ Message: "Mine" }));

  // What was typed is a draft like any other, so it is not saved over another admin's change.
  await arrestor.admin("PUT", route, [{ ...shared, message: "Theirs" }]);
  await person.waitsForRefresh();
  await person.does("Try and save");
  await person.sees("Their “Message” is “Theirs”");
  assert.equal((await arrestor.list(route))[0].message, "Theirs");
  assert.equal(await person.page.locator("#editor [name=message]").inputValue(), "Mine");
}

export async function connectsEarly(person, _arrestor, { proxy }) {
  const menu = person.page.getByRole("navigation", { name: "Main" });
  const menuPosition = () => menu.evaluate((element) => element.scrollLeft);
  const isFaded = (button) => button.evaluate((element) => getComputedStyle(element).opacity < 1);
  const createKey = person.button("Create key");
  const copy = person.page.locator("#snippets [data-copy]").first();
  let scrolledTo;
  await usesEarly(person, proxy, "/connect?workspace_id=acme", async () => {
    await person.fills({ "Key name": "early", "The gateway's URL": "https://gateway.test" });
    await menu.evaluate((element) => element.scrollTo(20, 0));
    scrolledTo = await menuPosition();
    // These buttons need the script, so they do not look ready.
    assert(await isFaded(createKey));
    assert(await isFaded(copy));
  });
  assert.equal(await menuPosition(), scrolledTo);
  assert(!(await isFaded(copy)));
  await person.sees("ANTHROPIC_BASE_URL=https://gateway.test");
  await person.does("Create key");
  await person.readsNotice("early");
}
