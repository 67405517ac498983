// Makes an element look like its fresh copy, and touches only what differs. So focus, scroll,
// selection and open rows all stay as they are.
//
//   data-row   tells an element from its siblings, as `id` does
//   data-kept  the element belongs to the script, and is left alone
//   inert      on a form: it does not apply now, and is hidden but keeps its space

import { hasDraft } from "./drafts.js";

// Attributes that the person or the script has set, of which the server knows nothing.
const OWN_ATTRIBUTES = new Set(["open", "aria-busy", "aria-disabled", "data-copied"]);

// For each element, when an action last changed it, on the clock of `performance.now()`.
const actedAt = new WeakMap();

// Shields an element from the pages that are on their way, which show it as it was before.
export function markActedOn(element) {
  actedAt.set(element, performance.now());
}

// A fact in a list is known by its term. Nodes with the same identity are matched in their order.
function identityOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  // A form's `id` property is its field of that name, if it has one.
  const id = node.getAttribute("id") ?? node.getAttribute("data-row");
  const term = node.firstElementChild?.matches("dt") ? node.firstElementChild.textContent : "";
  return `${node.nodeName} ${id} ${term}`;
}

// Moves the focus out of an element that is about to go. From its new place, a second Enter does
// nothing, and Tab carries on nearby.
export function rescueFocus(element) {
  if (!element.contains(document.activeElement)) return;
  const refuge = element.parentElement.closest("[data-row], main");
  if (!refuge) return;
  refuge.tabIndex = -1;
  refuge.focus({ preventScroll: true });
}

export function setInert(form, isInert) {
  if (isInert) rescueFocus(form);
  form.inert = isInert;
}

function patchAttributes(element, fresh) {
  for (const { name } of [...element.attributes]) {
    const holdsRescuedFocus = name === "tabindex" && element === document.activeElement;
    const isOwn = OWN_ATTRIBUTES.has(name) || holdsRescuedFocus;
    if (!isOwn && !fresh.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (OWN_ATTRIBUTES.has(name)) continue;
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
}

// Gives `parent` the children of `fresh`, in their order. Those that it has are patched.
export function patchChildren(parent, fresh, askedAt) {
  const unmatched = Map.groupBy(parent.childNodes, identityOf);
  const wanted = [];
  for (const freshChild of fresh.childNodes) {
    const child = unmatched.get(identityOf(freshChild))?.shift();
    if (child) patch(child, freshChild, askedAt);
    wanted.push(child ?? freshChild.cloneNode(true));
  }

  for (const leftOver of [...unmatched.values()].flat()) {
    rescueFocus(leftOver);
    leftOver.remove();
  }
  putInOrder(parent, wanted);
}

// An element that is moved loses its focus and selection, so this moves few, and text by
// preference.
function putInOrder(parent, wanted) {
  const elements = wanted.filter((node) => node instanceof Element);
  const focused = document.activeElement;
  for (const [index, element] of elements.entries()) {
    const occupant = parent.children[index] ?? null;
    if (occupant !== element) parent.insertBefore(element, occupant);
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });

  let next = null;
  for (const node of wanted.toReversed()) {
    const isInPlace = node.parentNode === parent && node.nextSibling === next;
    if (!(node instanceof Element) && !isInPlace) parent.insertBefore(node, next);
    next = node;
  }
}

// `fresh` is from a page that was asked for at `askedAt`.
export function patch(node, fresh, askedAt) {
  if (!(node instanceof Element)) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  // The rows of a list follow rules of their own.
  const isLeftAlone = node.matches("[data-kept], [data-rows], [data-list] [data-pager]");
  if (isLeftAlone || node.ariaBusy || askedAt < actedAt.get(node)) return;

  if (node instanceof HTMLFormElement) {
    setInert(node, fresh.inert);
    // A draft keeps the tag of the version that it was begun on, so a stale save is refused.
    if (hasDraft(node)) return;
  }
  if (node.isEqualNode(fresh)) return;
  patchAttributes(node, fresh);
  patchChildren(node, fresh, askedAt);
}
