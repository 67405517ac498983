// A person at the console, who aims at a spot on the screen and presses whatever is there by then.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { eventually } from "../deployment.mjs";

// The browser takes a second tap within this time, and near the first, for a double tap.
const DOUBLE_TAP_MS = 500;

export class Person {
  pressedAt = 0;
  // Every change that the page has asked of the admin API.
  sent = [];
  actionIds = [];

  constructor({ page, isPhone, flightdeck }) {
    Object.assign(this, { page, isPhone, flightdeck });
    page.on("request", (request) => {
      const isChange = request.method() !== "GET" && request.url().includes("/v1/admin/");
      if (!isChange) return;
      this.sent.push(request.url());
      this.actionIds.push(request.headers()["x-action-id"]);
    });
  }

  async signIn(token) {
    await this.open("/sign-in");
    await this.page.getByLabel("Admin token").fill(token);
    await this.button("Sign in").click();
    await this.sees("Going wrong now");
    await this.waitsForScript();
  }

  open(path) {
    return this.page.goto(`${this.flightdeck}${path}`);
  }

  // The card, table row or list entry with this name.
  row(name) {
    return this.page
      .locator("main :is(article, tr, li, .line:not(.loop))")
      .filter({ has: this.page.getByText(name, { exact: true }) });
  }

  button(label, rowName) {
    const scope = rowName ? this.row(rowName) : this.page;
    return scope.getByRole("button", { name: label, exact: true });
  }

  sees(words, scope = this.page) {
    return scope.getByText(words).filter({ visible: true }).first().waitFor();
  }

  field(label) {
    return this.page.getByLabel(label, { exact: true });
  }

  async fills(values) {
    for (const [label, value] of Object.entries(values)) await this.field(label).fill(value);
  }

  // Until a page's script has started, its buttons look disabled. A person sees that, but Playwright does not.
  waitsForScript() {
    return this.page.waitForFunction(() => document.readyState === "complete");
  }

  // Playwright's own click waits until the element takes presses and nothing covers it.
  async taps(element) {
    await element.waitFor();
    await this.waitsForScript();
    await (this.isPhone ? element.tap() : element.click());
  }

  follows(name, rowName) {
    const scope = rowName ? this.row(rowName) : this.page;
    return this.taps(scope.getByRole("link", { name, exact: true }));
  }

  dialog() {
    return this.page.getByRole("dialog");
  }

  // Reads these words in the dialog, gives a reason, and confirms.
  async confirms({ words = [], reason } = {}) {
    for (const word of words) await this.sees(word, this.dialog());
    if (reason) await this.dialog().getByLabel("Reason").fill(reason);
    await this.taps(this.page.locator("#confirm"));
    this.pressedAt = performance.now();
  }

  cancels() {
    return this.taps(this.button("Cancel"));
  }

  // Presses a button and confirms it.
  async does(label, rowName, answers) {
    await this.taps(this.button(label, rowName));
    await this.confirms(answers);
  }

  async switchesTo(workspace) {
    await this.taps(this.page.locator("#switcher summary"));
    await this.taps(this.page.locator("#switcher").getByRole("link", { name: workspace, exact: true }));
    await this.page.waitForURL(new RegExp(`workspace_id=${workspace}`));
  }

  // Waits until a field is marked as wrong, with these words beside it.
  async seesErrorAt(label, words) {
    const field = this.field(label).and(this.page.locator("[aria-invalid]"));
    const errorId = await field.getAttribute("aria-errormessage");
    await this.sees(words, this.page.locator(`#${errorId}`).locator(".."));
  }

  // Presses a link that downloads a file, and returns the file's text.
  async downloads(name) {
    const download = this.page.waitForEvent("download");
    await this.follows(name);
    return text(await (await download).createReadStream());
  }

  notice() {
    return this.page.locator("#notice");
  }

  async readsNotice(...words) {
    const hasAll = (shown) => words.every((word) => shown.includes(word));
    await eventually(`a notice with ${words}`, async () => hasAll(await this.notice().textContent()));
  }

  async waitsUntilReady(button) {
    await button.waitFor();
    await this.waitsForScript();
    await eventually("the button to take presses", () => button.isEnabled());
  }

  // Scrolls to a button, waits until it takes presses, and returns its middle.
  async aim(button) {
    await eventually("the last press to be over", () => performance.now() - this.pressedAt > DOUBLE_TAP_MS);
    await button.evaluate((element) => element.scrollIntoView({ block: "center" }));
    await this.waitsUntilReady(button);
    const { x, y, width, height } = await button.boundingBox();
    return { x: x + width / 2, y: y + height / 2 };
  }

  async press({ x, y }) {
    await (this.isPhone ? this.page.touchscreen.tap(x, y) : this.page.mouse.click(x, y));
    this.pressedAt = performance.now();
  }

  async pressTwice(spot) {
    if (!this.isPhone) return this.page.mouse.dblclick(spot.x, spot.y);
    await this.press(spot);
    await this.press(spot);
  }

  // Runs `events`, and fails if a link, button or field is elsewhere afterwards, or has been replaced.
  async seesNothingMove(events) {
    const controls = await this.page.locator("a, button, input, select, textarea").elementHandles();
    const describe = (elements) =>
      elements.map((element) => {
        const { x, y } = element.getBoundingClientRect();
        const place = element.isConnected ? `${Math.round(x)},${Math.round(y)}` : "gone";
        const mayGo = element.closest(".empty, .messages, dialog, details:not([open])");
        return mayGo ? null : `${element.tagName} ${element.firstChild?.textContent.trim()} at ${place}`;
      });
    const before = await this.page.evaluate(describe, controls);
    await events();
    assert.deepEqual(await this.page.evaluate(describe, controls), before);
  }

  // Waits until a refresh that starts after this moment has been shown, which the start of the next one proves.
  async waitsForRefresh() {
    // The address is read each time, because the script rewrites it as it starts.
    const isRefresh = (request) => request.url() === this.page.url();
    await this.page.waitForRequest(isRefresh);
    await this.page.waitForRequest(isRefresh);
  }

  // Lets the next matching request reach the server, but keeps its answer from the page until `release` is called.
  async delaysAnswer(matches) {
    const answered = Promise.withResolvers();
    const released = Promise.withResolvers();
    const delay = async (route) => {
      const response = await route.fetch();
      answered.resolve();
      await released.promise;
      await route.fulfill({ response });
    };
    await this.page.route(matches, delay, { times: 1 });
    return { answered: answered.promise, release: released.resolve };
  }
}
