// Two people release a refund in the console, under a rule that an owner has just written there.
// It reads its setup as JSON from standard input. If it fails, the process ends with status 1.

import assert from "node:assert/strict";
import { json } from "node:stream/consumers";
import { openPage, watchForProblems } from "./chromium.mjs";
import { assertAccessible } from "./console/accessibility.mjs";
import { Person } from "./console/person.mjs";
import { Deployment, eventually } from "./deployment.mjs";

const APPROVERS = ["user:alice@example.com", "user:bob@example.com", "user:carol@example.com"];

const setup = await json(process.stdin);
const { isPhone, flightdeck } = setup;
const arrestor = new Deployment(setup);
const session = isPhone ? "on-a-phone" : "on-a-desktop";
const { browser, page: firstPage } = await openPage({ executablePath: setup.chromium, isPhone });
const people = [];
const problemLists = [];

// Each page of the browser has cookies of its own.
async function signIn(token, page) {
  const person = new Person({ page, isPhone, flightdeck });
  people.push(person);
  problemLists.push(watchForProblems(page));
  await person.signIn(token);
  return person;
}

function anotherPage() {
  return browser.newPage({ viewport: firstPage.viewportSize(), isMobile: isPhone, hasTouch: isPhone });
}

async function looksAt({ page }, name) {
  await page.screenshot({ path: `${setup.screenshots}/${name}.png`, fullPage: true });
  const overflow = await page.evaluate(() => document.documentElement.scrollWidth - innerWidth);
  assert(overflow <= 0, `${name} is wider than the screen`);
}

async function writesRule(owner) {
  await owner.open("/policy?workspace_id=acme");
  await owner.fills({ Id: "refunds", Tools: "refund", Approvers: APPROVERS.join(", "), Quorum: "2" });
  await looksAt(owner, "form");
  await owner.does("Try and save");
  await owner.sees("bob@example.com", owner.row("refunds"));
  await looksAt(owner, "rules");
  const [rule] = await arrestor.list("workspaces/acme/policies");
  assert.deepEqual([rule.approvers, rule.quorum], [APPROVERS, 2]);
}

async function holdRefund(name) {
  const answer = arrestor.send(name, "refund", { amount: 50_000 });
  const find = async () => (await arrestor.list(`approvals?search=${name}`))[0];
  const { id } = await eventually("the refund to be held", find);
  return { id, answer };
}

function firstCard({ page }) {
  return page.locator("article").first();
}

function approveButton(person) {
  return firstCard(person).getByRole("button", { name: "Approve" });
}

// Where the next card's buttons are. Someone may be about to press one.
function topOfSecondCard({ page }) {
  const card = page.locator("article").nth(1);
  return card.evaluate((element) => Math.round(element.getBoundingClientRect().top + scrollY));
}

async function vote(alice, bob) {
  const refund = await holdRefund(`${session}-1`);
  const nextRefund = await holdRefund(`${session}-2`);
  for (const person of [alice, bob]) await person.open(`/approvals?search=${session}`);
  const waitingFor = firstCard(bob).locator(".waiting-for");
  await bob.sees(`2 more of ${APPROVERS.join(", ")}`, waitingFor);
  const places = [await topOfSecondCard(bob)];

  await firstCard(alice).getByLabel("Reason").fill("The invoice and the customer's letter both check out");
  await alice.taps(approveButton(alice));
  await alice.readsNotice("Your vote is counted");
  await bob.sees(APPROVERS[0], firstCard(bob).locator(".votes"));
  await bob.sees(`1 more of ${APPROVERS.slice(1).join(", ")}`, waitingFor);
  await alice.sees("You have agreed already", firstCard(alice));
  assert(await approveButton(alice).isDisabled());
  assert.equal((await arrestor.admin("GET", `approvals/${refund.id}`)).status, "pending");
  places.push(await topOfSecondCard(bob), await topOfSecondCard(alice));
  await looksAt(alice, "own-vote");
  await looksAt(bob, "one-vote");
  await assertAccessible(bob.page);

  await bob.taps(approveButton(bob));
  assert.equal((await refund.answer).status, 200);
  await bob.sees(APPROVERS[1], firstCard(bob).locator(".votes"));
  places.push(await topOfSecondCard(bob));
  await looksAt(bob, "two-votes");
  const votes = firstCard(bob).locator(".votes");
  assert(await votes.evaluate((it) => it.scrollHeight <= it.clientHeight + 1), "a voter is out of sight");

  await bob.taps(bob.button("Deny", `${session}-2`));
  assert.equal((await nextRefund.answer).status, 403);
  return places;
}

async function endsSignIn(owner, bob) {
  await owner.open("/users");
  const row = owner.page.locator("#sign-ins li").filter({ hasText: "bob@example.com" });
  await looksAt(owner, "sign-ins");
  await owner.taps(row.getByRole("button", { name: "End", exact: true }));
  await owner.confirms({ words: ["bob@example.com"] });
  await row.waitFor({ state: "detached" });
  await bob.open("/approvals");
  await bob.field("Admin token").waitFor();
}

async function changesRole(owner) {
  const row = owner.page.locator("#users li").filter({ hasText: "victor@example.com" });
  const role = isPhone ? "viewer" : "developer";
  await owner.taps(row.getByText("Change roles"));
  await row.getByLabel("Make them").selectOption(role);
  await owner.taps(row.getByRole("button", { name: "Give" }));
  await owner.confirms({ words: ["victor@example.com"] });
  await owner.readsNotice("Saved.");
  await owner.sees(`${role} in acme`, row);
}

try {
  const owner = await signIn(setup.token, firstPage);
  await writesRule(owner);
  const alice = await signIn(setup.userTokens.alice, await anotherPage());
  const bob = await signIn(setup.userTokens.bob, await anotherPage());
  const places = await vote(alice, bob);
  await endsSignIn(owner, bob);
  await changesRole(owner);
  assert.equal(new Set(places).size, 1, `votes move the next card, which was at ${places}`);
  assert.deepEqual(problemLists.flat(), []);
} catch (error) {
  console.error(error, problemLists.flat());
  for (const { page } of people) {
    console.error(page.url(), (await page.locator("body").innerText()).slice(0, 3000));
  }
  process.exitCode = 1;
}
await browser.close();
// A held call would keep the process alive.
process.exit();
