// Checks the page that the browser shows with axe-core.

import assert from "node:assert/strict";
import axe from "axe-core";

const FAILING_IMPACTS = ["serious", "critical"];

async function findViolations(page, colorScheme) {
  await page.emulateMedia({ colorScheme });
  // Contrast must not be measured while one colour fades into another.
  await page.waitForFunction(() => !document.getAnimations().some((it) => it instanceof CSSTransition));
  // A script tag would break the page's content security policy. What the debugger evaluates is exempt.
  if (!(await page.evaluate(() => "axe" in window))) await page.evaluate(axe.source);
  // Without `preload`, axe makes no requests of its own.
  const options = { preload: false, resultTypes: ["violations"] };
  const violations = await page.evaluate(async (it) => (await window.axe.run(it)).violations, options);
  return violations.filter(({ impact }) => FAILING_IMPACTS.includes(impact));
}

function describe(colorScheme, { id, impact, help, nodes }) {
  const elements = nodes.map(({ target, html, failureSummary }) => {
    const lines = [html.replace(/\s+/g, " "), ...failureSummary.split("\n").filter(Boolean)];
    return `  ${target.join(" ")}\n${lines.map((line) => `    ${line}\n`).join("")}`;
  });
  return `[${colorScheme}] ${id} (${impact}): ${help}\n${elements.join("")}`;
}

// Fails with a list of every serious or critical violation, in the light and in the dark colour scheme.
// The page is left in the scheme that it had.
export async function assertAccessible(page) {
  const wasDark = await page.evaluate(() => matchMedia("(prefers-color-scheme: dark)").matches);
  const found = [];
  for (const colorScheme of ["light", "dark"]) {
    for (const violation of await findViolations(page, colorScheme)) {
      found.push(describe(colorScheme, violation));
    }
  }
  await page.emulateMedia({ colorScheme: wasDark ? "dark" : "light" });
  assert(found.length === 0, `${page.url()} is not accessible:\n\n${found.join("\n")}`);
}
