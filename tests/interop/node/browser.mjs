// One page of a headless Chromium, driven by JSON lines. Labels and names match in full.
//   {"goto": URL}    {"fill": LABEL, "value": TEXT}    {"click": NAME}    {"waitFor": TEXT}
// Each is answered with {"url", "status", "title", "text", "overflows", "problems"}.
// It agrees when a page asks for confirmation. A command that fails ends the process with status 1.

import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import { chromium } from "playwright-core";

// Under the Rust harness's PATIENCE, so that a failing test shows this script's message.
const TIMEOUT_MS = 15_000;
const PHONE = { viewport: { width: 360, height: 740 }, isMobile: true, hasTouch: true };
const FLAGS = [
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-gpu",
  "--disable-quic",
  "--disable-sync",
  "--no-first-run",
  // Whatever the flags above miss cannot leave the machine either.
  "--no-proxy-server",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE ::1, EXCLUDE localhost",
];

const named = (page, role, name) => page.getByRole(role, { name, exact: true });

const actions = {
  goto: (page, url) => page.goto(url),
  fill: (page, label, value) => page.getByLabel(label, { exact: true }).fill(value),
  // Playwright returns once a navigation that the click starts has committed.
  click: (page, name) =>
    named(page, "button", name)
      .or(named(page, "link", name))
      .click(),
  waitFor: (page, text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
};

function isProblem(message) {
  const text = message.text();
  if (`${message.location().url} ${text}`.includes("/favicon.ico")) return false;
  if (text.startsWith("Failed to load resource: the server responded with a status of")) return false;
  // Chromium logs every CSP violation, but one of a report-only policy below the error level.
  return message.type() === "error" || text.includes("Content Security Policy");
}

// Returns a function that reads the page's state.
function watch(page) {
  let status = null;
  const problems = [];
  page.on("response", (response) => {
    if (response.request().isNavigationRequest() && response.frame() === page.mainFrame()) {
      status = response.status();
    }
  });
  page.on("console", (message) => {
    if (isProblem(message)) problems.push(`console: ${message.text()}`);
  });
  page.on("pageerror", (error) => problems.push(`page error: ${error.message}`));
  page.on("dialog", (dialog) => {
    if (dialog.type() === "confirm") return dialog.accept();
    problems.push(`${dialog.type()} dialog: ${dialog.message()}`);
    // Dismissing a beforeunload dialog would cancel the navigation.
    return dialog.type() === "beforeunload" ? dialog.accept() : dialog.dismiss();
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

// Chromium exits when its pipe to this process closes, so it does not outlive even a SIGKILL.
// Playwright's handlers for these two signals would keep the script running.
const browser = await chromium.launch({
  executablePath: args.chromium,
  args: FLAGS,
  handleSIGHUP: false,
  handleSIGTERM: false,
});
const page = await browser.newPage(args.phone ? PHONE : {});
page.setDefaultTimeout(TIMEOUT_MS);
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
