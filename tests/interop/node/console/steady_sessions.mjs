// Scenarios in which a button for a session could end up over another target.

import assert from "node:assert/strict";

export async function reviveTwice(person, arrestor) {
  for (const session of ["c", "b", "a"]) await arrestor.kill(`run-${session}`);
  await person.open("/sessions?state=killed");
  const spot = await person.aim(person.button("Revive", "run-a"));
  await person.seesNothingMove(async () => {
    await person.press(spot);
    await person.pressTwice(await person.aim(person.page.locator("#confirm")));
    await person.readsNotice("Revived.", "Session run-a in acme");
    await person.waitsForRefresh();
    await person.press(spot);
  });
  assert.equal(await person.dialog().count(), 0);
  assert.deepEqual(await arrestor.killedSessions(), ["run-b", "run-c"]);
  assert.equal(person.sent.length, 1);
}

export async function killTwice(person, arrestor) {
  const pages = ["/", "/session?workspace_id=acme&session_id=run"];
  await arrestor.call("run");
  for (const path of pages) {
    await person.open(path);
    const spot = await person.aim(person.button("Kill session"));
    await person.seesNothingMove(async () => {
      await person.press(spot);
      await person.confirms();
      await person.readsNotice("Killed.", "Session run in acme");
      // Even a second press that comes after Revive is ready must miss it.
      await person.waitsUntilReady(person.button("Revive"));
      await person.press(spot);
    });
    assert.equal(await person.dialog().count(), 0);
    assert.deepEqual(await arrestor.killedSessions(), ["run"]);
    await person.does("Revive");
    await person.readsNotice("Revived.");
  }
  assert.equal(person.sent.length, 2 * pages.length);
}

export async function resortedSessions(person, arrestor) {
  await arrestor.call("run-a");
  await arrestor.call("run-b");
  await person.open("/");
  const spot = await person.aim(person.button("Kill session", "run-b"));
  await person.seesNothingMove(async () => {
    await arrestor.call("run-a", "search");
    // More than the overview lists, and all ahead of the two above.
    for (const number of [1, 2, 3, 4, 5]) await arrestor.call(`z${number}-${"long".repeat(20)}`);
    await person.sees("z5-long");
    await person.press(spot);
    await person.confirms({ words: ["Session run-b in acme"] });
    await person.sees("killed", person.row("run-b"));
  });
  assert.deepEqual(await arrestor.killedSessions(), ["run-b"]);
  await person.press(await person.aim(person.button("Update list")));
  await person.sees("z5-long", person.page.locator("tbody tr").first());
}

export async function killedElsewhere(person, arrestor) {
  await arrestor.call("run");
  await person.open("/session?workspace_id=acme&session_id=run");
  const spot = await person.aim(person.button("Kill session"));
  await person.seesNothingMove(async () => {
    await arrestor.kill("run", "a long reason ".repeat(50));
    await person.waitsUntilReady(person.button("Revive"));
    await person.press(spot);
  });
  assert.equal(await person.dialog().count(), 0);
}
