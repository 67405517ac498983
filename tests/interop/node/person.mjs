// A person at the console, who aims at a spot on the screen and presses whatever is there by then.

import assert from "node:assert/strict";
import { eventually } from "./deployment.mjs";

// The browser takes a second tap within this time, and near the first, for a double tap.
const DOUBLE_TAP_MS = 500;

export class Person {
  pressedAt = 0;
  // Every change that the page has asked of the admin API.
  sent = [];

  constructor({ page, isPhone, flightdeck }) {
    Object.assign(this, { page, isPhone, flightdeck });
    page.on("request", (request) => {
      const isChange = request.method() !== "GET" && request.url().includes("/v1/admin/");
      if (isChange) this.sent.push(request.url());
    });
  }

  async signIn(token) {
    await this.open("/sign-in");
    await this.page.getByLabel("Admin token").fill(token);
    await this.button("Sign in").click();
    await this.sees("Overview");
  }

  open(path) {
    return this.page.goto(`${this.flightdeck}${path}`);
  }

  // The card, table row or list entry with this name.
  row(name) {
    return this.page.locator("article, tr, li").filter({ has: this.page.getByText(name, { exact: true }) });
  }

  button(label, rowName) {
    const scope = rowName ? this.row(rowName) : this.page;
    return scope.getByRole("button", { name: label, exact: true });
  }

  sees(text, scope = this.page) {
    return scope.getByText(text).filter({ visible: true }).first().waitFor();
  }

  notice() {
    return this.page.locator("#notice");
  }

  async readsNotice(...words) {
    for (const word of words) await this.notice().filter({ hasText: word }).waitFor();
  }

  waitsUntilReady(button) {
    return eventually("the button to take presses", () => button.isEnabled());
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
        const mayGo = element.closest(".empty, .messages");
        return mayGo ? null : `${element.tagName} ${element.firstChild?.textContent.trim()} at ${place}`;
      });
    const before = await this.page.evaluate(describe, controls);
    await events();
    assert.deepEqual(await this.page.evaluate(describe, controls), before);
  }

  // Waits until a refresh that starts after this moment has been shown, which the start of the next one proves.
  async waitsForRefresh() {
    await this.page.waitForRequest(this.page.url());
    await this.page.waitForRequest(this.page.url());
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
