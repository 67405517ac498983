// One page of a headless Chromium, driven by JSON lines. Labels and names match in full.
//   {"goto": URL}    {"fill": LABEL, "value": TEXT}    {"click": NAME}    {"waitFor": TEXT}
// Each is answered with {"url", "status", "title", "text", "overflows", "problems"}.
// While a dialog is open, clicks go to it. A command that fails ends the process with status 1.

import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import { openPage, watchForProblems } from "./chromium.mjs";

const named = (page, role, name) => page.getByRole(role, { name, exact: true });

const actions = {
  goto: (page, url) => page.goto(url),
  fill: (page, label, value) => page.getByLabel(label, { exact: true }).fill(value),
  // Playwright returns once a navigation that the click starts has committed.
  click: async (page, name) => {
    const dialog = page.getByRole("dialog");
    const scope = (await dialog.count()) > 0 ? dialog : page;
    await named(scope, "button", name)
      .or(named(scope, "link", name))
      .click();
  },
  waitFor: (page, text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
};

// Returns a function that reads the page's state.
function watch(page) {
  let status = null;
  const problems = watchForProblems(page);
  page.on("response", (response) => {
    if (response.request().isNavigationRequest() && response.frame() === page.mainFrame()) {
      status = response.status();
    }
  });
  return async () => {
    await page.waitForLoadState();
    const content = await page.evaluate(() => ({
      title: document.title,
      // biome-ignore lint/performance/useDomNodeTextContent: tests assert on what a reader sees.
      text: document.body?.innerText ?? "",
      // Not innerWidth, which a phone widens to fit the content.
      overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
    }));
    return { url: page.url(), status, ...content, problems: problems.splice(0) };
  };
}

async function perform(page, { value, ...command }) {
  const [name, ...others] = Object.keys(command);
  if (!Object.hasOwn(actions, name) || others.length > 0) {
    throw new Error(`expected one of ${Object.keys(actions).join(", ")}`);
  }
  if (value === undefined && name === "fill") throw new Error('expected a "value"');
  await actions[name](page, command[name], value);
}

const { values: args } = parseArgs({ options: { chromium: { type: "string" }, phone: { type: "boolean" } } });
if (!args.chromium) {
  console.error("usage: browser.mjs --chromium PATH [--phone]");
  process.exit(2);
}

const { browser, page } = await openPage({ executablePath: args.chromium, isPhone: args.phone });
const state = watch(page);

for await (const line of createInterface({ input: process.stdin })) {
  try {
    await perform(page, JSON.parse(line));
    console.log(JSON.stringify(await state()));
  } catch (error) {
    console.error(`browser.mjs: ${line} failed on ${page.url()}: ${error.message}`);
    await browser.close();
    process.exit(1);
  }
}
await browser.close();
