// The URL fragment holds all state, and the controls are always drawn from it. `at` is a section's id.
// Each history entry also remembers which element had the focus when the reader left it.

const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const formatHash = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;
const formatCasesHash = (values) => formatHash({ ...values, at: "cases" });
const createCaseLink = (id, backend) => (caseIndices.has(id) ? h("a", { href: formatCasesHash({ case: id, backend }) }, id) : id);
const watchers = [], lastValues = new Map();

// Call `draw` with the state at the first redraw, and whenever one of `keys` changes.
function watchState(keys, draw) {
  watchers.push((state) => {
    const values = JSON.stringify(keys.map((key) => state[key]));
    if (lastValues.get(draw) !== values) draw(state);
    lastValues.set(draw, values);
  });
}

// Update the controls, the navigation links and every watcher from the state.
function redraw() {
  const state = readState();
  for (const control of document.querySelectorAll("[data-key]")) {
    if (control.type === "checkbox") control.checked = Boolean(state[control.dataset.key]);
    else control.value = state[control.dataset.key] ?? control.dataset.default ?? "";
  }
  for (const link of document.querySelectorAll("nav a")) link.href = formatHash({ ...state, at: link.dataset.at });
  for (const watcher of watchers) watcher(state);
}

// Return a selector that finds `element` again after its section has been redrawn.
function getSelector(element) {
  if (element.id) return `#${element.id}`;
  if (element.dataset.case) return `[data-case="${CSS.escape(element.dataset.case)}"]`;
  const parent = element.parentElement;
  return parent ? `${getSelector(parent)} > :nth-child(${[...parent.children].indexOf(element) + 1})` : ":root";
}

// Add a history entry for `hash`, and note in the current one that the reader left it from `element`.
function pushEntry(hash, element, inputKey = null) {
  const origin = element && element !== document.body
    && { selector: getSelector(element), top: element.getBoundingClientRect().top, case: element.closest("[data-case]")?.dataset.case };
  history.replaceState({ origin }, "");
  history.pushState({ inputKey }, "", hash);
}

// Merge `values` into the state. Consecutive edits in the text input `inputKey` share one history entry.
function updateState(values, inputKey = null) {
  const hash = formatHash({ ...readState(), ...values });
  if (inputKey && history.state?.inputKey === inputKey) history.replaceState(history.state, "", hash);
  else pushEntry(hash, document.activeElement, inputKey);
  redraw();
}

// Redraw, then scroll to and focus `origin` if it exists, or else the message, open item or section that the state names.
function navigateToState(origin = null) {
  redraw();
  const state = readState(), section = [...document.querySelectorAll("section:not([hidden])")].find((item) => item.id === state.at);
  const isOtherCase = state.case && origin?.case && origin.case !== state.case;
  if (origin?.case && !isOtherCase) revealCase(origin.case);
  const element = origin && !isOtherCase && document.querySelector(origin.selector);
  if (element) {
    focusElement(element, { preventScroll: true });
    scrollBy(0, element.getBoundingClientRect().top - origin.top);
    return;
  }
  const target = (section ?? document).querySelector(".link-error") ?? (section ?? document).querySelector(".expandable[open] > summary") ?? section?.querySelector("h2");
  if (!target) return scrollTo(0, 0);
  target.scrollIntoView();
  focusElement(target, { preventScroll: true });
}

// Show `messages`, on the parts of a link that match nothing, under the heading of the section `sectionId`.
function showLinkErrors(sectionId, messages) {
  const container = $(sectionId).hidden ? $("page-errors") : $(sectionId);
  document.querySelector(`.link-error[data-section="${sectionId}"]`)?.remove();
  if (!messages.length) return;
  const alert = h("div.alert.link-error", { role: "alert", "data-section": sectionId }, messages.map((message) => h("p", null, message)));
  if (container.querySelector("h2")) container.querySelector("h2").after(alert);
  else container.append(alert);
}

const describeUnknownValue = (noun, value, known = []) => `This report has no ${noun} “${value}”.${known.length ? ` It has ${known.join(", ")}.` : ""}`;

// Fill the select element `id` with `values`, after an empty option that is labelled `emptyLabel`.
function addOptions(id, values, emptyLabel = "any") {
  $(id).append(new Option(emptyLabel, ""), ...values.map((value) => new Option(value, value)));
}

// Bind the controls and links to the state, build the navigation, and draw the page.
function start() {
  for (const control of document.querySelectorAll("[data-key]")) {
    const { key } = control.dataset, sectionId = control.closest("section").id;
    control.oninput = () => updateState(
      { [key]: control.type === "checkbox" ? control.checked && "yes" : control.value, at: sectionId, ...(sectionId === "cases" && { case: "" }) },
      control.type === "search" ? key : null);
  }
  for (const section of document.querySelectorAll("section:not([hidden])"))
    document.querySelector("nav").append(h("a", { "data-at": section.id }, section.dataset.name ?? section.querySelector("h2").textContent));
  addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    pushEntry(link.getAttribute("href"), link);
    navigateToState();
  });
  // A browser would restore a position in rows that are not drawn yet.
  history.scrollRestoration = "manual";
  addEventListener("popstate", () => navigateToState(history.state?.origin));
  navigateToState();
}
