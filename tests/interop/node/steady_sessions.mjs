// Scenarios in the lists of sessions, and on a session's page.

import assert from "node:assert/strict";

export async function reviveTwice(person, arrestor) {
  for (const session of ["d", "c", "b", "a"]) await arrestor.kill(`run-${session}`);
  await person.open("/sessions?active=false");
  // With a notice already shown, only a row that left could bring the next one to the same spot.
  await person.press(await person.aim(person.button("Revive", "run-d")));
  await person.sees("Done.");
  const spot = await person.aim(person.button("Revive", "run-a"));
  await person.seesNothingMove(async () => {
    await person.pressTwice(spot);
    await person.waitsForRefresh();
    await person.press(spot);
    await person.waitsForRefresh();
    assert.deepEqual(await arrestor.killedSessions(), ["run-b", "run-c"]);
  });
  assert.equal(person.sent.length, 2);
  await person.readsNotice("revived", "Session run-a in acme");
  await person.sees("active", person.row("run-a"));
}

export async function killTwice(person, arrestor) {
  const pages = ["/", "/sessions", "/session?workspace_id=acme&session_id=run"];
  await arrestor.call("run");
  for (const path of pages) {
    await person.open(path);
    const spot = await person.aim(person.button("Kill session"));
    await person.seesNothingMove(async () => {
      await person.press(spot);
      await person.sees("Killed.");
      // Even a second press that comes after Revive is ready must miss it.
      await person.waitsUntilReady(person.button("Revive"));
      await person.press(spot);
    });
    await person.readsNotice("Session run in acme");
    assert.deepEqual(await arrestor.killedSessions(), ["run"]);
    await person.press(await person.aim(person.button("Revive")));
    await person.readsNotice("revived");
  }
  assert.equal(person.sent.length, 2 * pages.length);
}

async function killWhileOthersRise(person, arrestor, path) {
  await arrestor.call("run-a");
  await arrestor.call("run-b");
  await person.open(path);
  const spot = await person.aim(person.button("Kill session", "run-b"));
  await person.seesNothingMove(async () => {
    await arrestor.call("run-a", "search");
    // More than the overview lists, and all ahead of the two above in either order.
    for (const number of [1, 2, 3, 4, 5]) await arrestor.call(`z${number}-${"long".repeat(20)}`);
    await person.sees("z5-long");
    await person.press(spot);
    await person.sees("Killed.");
    assert.deepEqual(await arrestor.killedSessions(), ["run-b"]);
    await person.sees("killed", person.row("run-b"));
  });
  await person.press(await person.aim(person.button("Update list")));
  await person.sees("z5-long", person.page.locator("tbody tr").first());
}

export function resortedSessions(person, arrestor) {
  return killWhileOthersRise(person, arrestor, "/sessions");
}

export function resortedOverview(person, arrestor) {
  return killWhileOthersRise(person, arrestor, "/");
}

export async function killById(person, arrestor) {
  await arrestor.call("run");
  await person.open("/sessions");
  await person.page.getByLabel("Session id").fill("typed");
  const spot = await person.aim(person.button("Kill by id"));
  await person.seesNothingMove(async () => {
    await person.pressTwice(spot);
    await person.sees("Killed.");
    await person.row("typed").waitFor();
  });
  await person.readsNotice("Session typed in acme");
  assert.equal(person.sent.length, 1);
}

export async function killedElsewhere(person, arrestor) {
  await arrestor.call("run");
  await person.open("/session?workspace_id=acme&session_id=run");
  const spot = await person.aim(person.button("Kill session"));
  const timeline = person.page.locator("table");
  const before = await timeline.boundingBox();
  await person.seesNothingMove(async () => {
    await arrestor.kill("run", "a long reason ".repeat(50));
    await person.waitsUntilReady(person.button("Revive"));
    await person.press(spot);
  });
  assert.deepEqual(person.sent, []);
  assert.equal((await timeline.boundingBox()).y, before.y);
}

export async function timelineBeingRead(person, arrestor) {
  await arrestor.call("run", "first_tool");
  await person.open("/session?workspace_id=acme&session_id=run");
  await person.press(await person.aim(person.page.getByText("first_tool")));
  await arrestor.call("run", "second_tool");
  await person.waitsForRefresh();
  assert.equal(await person.page.getByText("second_tool").count(), 0);
  await person.sees("paused");
  await person.press(await person.aim(person.page.getByText("Workspace", { exact: true })));
  await person.sees("second_tool");
}
