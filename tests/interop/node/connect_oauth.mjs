// An admin adds a protected MCP server in the console, presses Connect, and consents on the server's page.
// The one argument is JSON: {chromium, flightdeck, token, workspace, serverUrl, screenshots}.
// If `screenshots` names a directory, each step leaves a picture there.

import assert from "node:assert/strict";
import { openPage, watchForProblems } from "./chromium.mjs";
import { Person } from "./console/person.mjs";

const { chromium, flightdeck, token, workspace, serverUrl, screenshots } = JSON.parse(process.argv[2]);
const { browser, page } = await openPage({ executablePath: chromium });
const problems = watchForProblems(page);
const person = new Person({ page, flightdeck });

async function takePicture(name) {
  if (screenshots) await page.screenshot({ path: `${screenshots}/${name}.png`, fullPage: true });
}

try {
  await person.signIn(token);
  await person.follows("Connections");
  await person.follows("Add server");
  await person.fills({ Id: "billing", URL: serverUrl });
  await page.getByRole("combobox", { name: "Authentication" }).selectOption("oauth");
  await takePicture("form");
  await person.does("Save server");

  await person.sees(/^not connected$/, person.row("billing"));
  await takePicture("not-connected");
  await person.taps(person.button("Connect", "billing"));

  await person.sees("Let this application read your invoices?");
  await person.taps(person.button("Allow"));

  await person.sees(/^connected$/, person.row("billing"));
  await takePicture("connected");
  assert(page.url().startsWith(`${flightdeck}/connections?workspace_id=${workspace}`), page.url());
  assert(await person.button("Disconnect", "billing").isVisible());
  assert.deepEqual(problems, []);
} finally {
  await takePicture("last");
  await browser.close();
}
