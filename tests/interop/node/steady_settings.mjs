// Scenarios on the pages that list keys, upstreams and tokens, or that save settings.

import assert from "node:assert/strict";

async function removeOnce(person, label, name, outcome) {
  const spot = await person.aim(person.button(label, name));
  const sentBefore = person.sent.length;
  await person.seesNothingMove(async () => {
    await person.press(spot);
    await person.sees("Done.");
    await person.press(spot);
    await person.readsNotice(name);
    await person.sees(outcome, person.row(name));
  });
  assert.equal(person.sent.length, sentBefore + 1);
}

export async function deleteTwice(person, arrestor) {
  for (const name of ["first", "second", "third"]) {
    await arrestor.admin("POST", "tokens", { name, role: "viewer", workspaceId: "acme" });
    await arrestor.admin("POST", "workspaces/acme/keys", { name: `${name}-key` });
    await arrestor.admin("PUT", `workspaces/acme/mcp-servers/${name}-server`, { url: arrestor.gateway });
  }
  await person.open("/users");
  await removeOnce(person, "Delete", "second", "Deleted");
  await person.open("/connections?workspace_id=acme");
  await removeOnce(person, "Revoke", "second-key", "Revoked");
  await person.open("/connections?workspace_id=acme");
  await removeOnce(person, "Delete", "second-server", "Deleted");
}

// This page is replaced after a change, so only the pause of a button that has just appeared protects it.
export async function disableTwice(person, arrestor) {
  await person.open("/settings?workspace_id=acme");
  const pressEnableAtOnce = () => {
    const observer = new MutationObserver(() => {
      const enable = document.querySelector("form[data-api$='/enable'] button");
      if (!enable) return;
      observer.disconnect();
      enable.click();
    });
    observer.observe(document.body, { childList: true, subtree: true });
  };
  await person.page.evaluate(pressEnableAtOnce);
  await person.press(await person.aim(person.button("Disable workspace")));
  await person.sees("Done.");
  assert.equal(person.sent.length, 1);
  assert((await arrestor.admin("GET", "workspaces/acme")).disabled);

  await person.press(await person.aim(person.button("Enable workspace")));
  await person.button("Disable workspace").waitFor();
}

export async function pauseAndResume(person, arrestor) {
  await arrestor.admin("POST", "workspaces/acme/keys", { name: "billing" });
  await person.open("/connections?workspace_id=acme");
  await person.page.locator("[name=caller]").fill(" billing ");
  await person.page.locator("[name=message]").fill("Ask <b>payments</b>");
  await person.press(await person.aim(person.button("Pause caller")));
  await person.sees("Ask <b>payments</b>", person.row("billing"));

  await person.press(await person.aim(person.button("Resume", "billing")));
  await person.row("billing").getByText("paused", { exact: true }).waitFor({ state: "detached" });
  const key = await arrestor.admin("GET", "workspaces/acme/keys/billing");
  assert.equal(key.pause, null);
}
