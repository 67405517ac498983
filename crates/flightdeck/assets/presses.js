// Drops presses that cannot have been meant for the button that they land on.

// How long a button ignores presses: about the time in which a person notices a change and stops
// their finger.
const SETTLE_MS = 500;
// The buttons whose presses may be dropped.
const GUARDED = "form[data-action] button:not([type]), #confirm, [data-update], #dismiss";
// For each button, the timer that ends its pause.
const timers = new WeakMap();

// Makes a button ignore presses for a moment.
function settle(button) {
  button.ariaDisabled = "true";
  clearTimeout(timers.get(button));
  const timer = setTimeout(() => button.removeAttribute("aria-disabled"), SETTLE_MS);
  timers.set(button, timer);
}

export function settleButtons() {
  for (const button of document.querySelectorAll(GUARDED)) settle(button);
}

// Returns the place on the screen of each button that can be pressed.
function buttonPlaces() {
  const places = new Map();
  for (const button of document.querySelectorAll(GUARDED)) {
    if (button.closest("[inert], [hidden]")) continue;
    const { x, y } = button.getBoundingClientRect();
    places.set(button, `${Math.round(x)},${Math.round(y)}`);
  }
  return places;
}

// Runs `change`, and settles each button that appears or moves. It may now be under a press that
// was aimed at something else.
export function changePage(change) {
  const before = buttonPlaces();
  change();
  for (const [button, place] of buttonPlaces()) {
    if (before.get(button) !== place) settle(button);
  }
}

function dropStrayClick(event) {
  const button = event.target.closest(GUARDED);
  if (!button) return;
  const isSecondClick = event.detail > 1;
  if (isSecondClick || button.ariaDisabled) {
    event.preventDefault();
    event.stopPropagation();
  }
}

// Drops the repeats of a held Enter, which would send a form again and again.
function dropRepeatedEnter(event) {
  const sendsForm = event.target.matches("button, input");
  if (event.repeat && event.key === "Enter" && sendsForm) event.preventDefault();
}

export function guardPresses() {
  document.addEventListener("click", dropStrayClick, { capture: true });
  document.addEventListener("keydown", dropRepeatedEnter, { capture: true });
  // The second half of a double click on a link lands on the page that the first half opened.
  settleButtons();
}
