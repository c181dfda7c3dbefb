// The list of cases, and the causes.

const MAX_CAUSES = 12, ROWS_PER_STEP = 5 * PAGE_SIZE;
let selection = { indices: [], columns: [] }, drawnStart = 0, drawnEnd = 0;  // The drawn rows are a range of `selection.indices`.

const findCaseRow = (id) => $("case-rows").querySelector(`[data-case="${CSS.escape(id)}"]`);

// Create the text that counts the selected cases, by direction in a comparison, or else by the outcomes of the selected backends.
function createCountText(state) {
  const { indices, columns } = selection, total = `${formatNumber(indices.length)} of ${formatCount(cases.length, "case")}`;
  const createLink = (values, text) => h("a", { href: formatCasesHash({ ...state, case: "", ...values }) }, text);
  const join = (items) => items.flatMap((item, index) => (index ? [", ", item] : item));
  const countOutcomes = (column) => Object.groupBy(indices, (index) => getOutcome(cases[index].cells[column]));
  if (!isComparison(state)) {
    return [total, !state.outcome && indices.length > 0 && columns.map((column) => [`. On ${backendNames[column]}: `, join(Object.entries(countOutcomes(column))
      .filter(([outcome]) => outcome !== "absent").sort((a, b) => (OUTCOME_RANKS[a[0]] ?? DEFAULT_RANK) - (OUTCOME_RANKS[b[0]] ?? DEFAULT_RANK))
      .map(([outcome, members]) => createLink({ backend: backendNames[column], outcome }, `${formatNumber(members.length)} ${outcome}`)))])];
  }
  const names = [state.backend, state.versus], pair = names.map((name) => backendNames.indexOf(name));
  const unpairedCount = cases.filter((item) => (item.cells[pair[0]] === null) !== (item.cells[pair[1]] === null)).length;
  const directions = state.outcome && state.versus_outcome ? ` have ${state.outcome} on ${names[0]} and ${state.versus_outcome} on ${names[1]}`
    : state.passes ? ` pass only on ${state.passes}`
      : [" pass on one only: ", join(names.map((name, side) => createLink({ passes: name }, `${formatNumber(countOutcomes(pair[side]).pass?.length ?? 0)} on ${name}`)))];
  return [total, directions, unpairedCount > 0 && `. ${formatCount(unpairedCount, "case")} that only one of them ran ${unpairedCount > 1 ? "are" : "is"} left out`];
}

// Show the controls of a comparison if `state` is one, and name the backend that each outcome filter applies to.
function drawComparisonControls(state) {
  const isPair = isComparison(state);
  $("versus").disabled = !state.backend && !state.versus;
  $("outcome-label").textContent = isPair ? `Outcome on ${state.backend}` : "Outcome";
  $("versus-outcome-label").textContent = `Outcome on ${state.versus}`;
  for (const id of ["versus-outcome", "passes"]) $(id).parentElement.hidden = !isPair;
  $("passes").replaceChildren();
  addOptions("passes", isPair ? [state.backend, state.versus] : [], "either");
  $("passes").value = state.passes ?? "";
}

// Return `state` without the filters that only a comparison of its two backends has.
function removeUnusedFilters(state) {
  const passes = [state.backend, state.versus].includes(state.passes) ? state.passes : "";
  return isComparison(state) ? { ...state, passes } : { ...state, passes: "", versus_outcome: "" };
}

// Find the cases that match the filters in `fullState`, and redraw their count, the filter tags and the list.
function filterCases(fullState) {
  const state = removeUnusedFilters(fullState);
  selection = selectCases(state);
  drawComparisonControls(state);
  $("count").replaceChildren(h("span", null, createCountText(state)));
  $("active").replaceChildren(...Object.keys(FILTERS).filter((key) => state[key]).map((key) => h("button.tag", {
    "aria-label": `Remove the filter ${FILTERS[key]}: ${state[key]}`,
    onclick: () => { updateState({ [key]: "", case: "" }); $("search").focus(); },
  }, `${FILTERS[key]}: ${(key === "view" && $("view").selectedOptions[0]?.text) || state[key]} ✕`)));
  drawRows(0, PAGE_SIZE, true);
}

// Draw the selected cases from `start` to `end`. Unless `replacesRows`, that range includes the rows that are drawn already.
function drawRows(start, end, replacesRows = false) {
  if (replacesRows) { $("case-rows").replaceChildren(); drawnStart = drawnEnd = start; }
  $("case-rows").prepend(...selection.indices.slice(start, drawnStart).map(createCaseRow));
  $("case-rows").append(...selection.indices.slice(drawnEnd, end).map(createCaseRow));
  [drawnStart, drawnEnd] = [start, Math.min(end, selection.indices.length)];
  $("earlier").hidden = !drawnStart;
  $("earlier").textContent = `Show earlier cases (${formatNumber(drawnStart)})`;
  $("more").hidden = drawnEnd === selection.indices.length;
  $("more").textContent = `Show more (${formatNumber(selection.indices.length - drawnEnd)})`;
}

// Return the row of the case `id`, or null if it is not selected. If it is not drawn yet, draw it among its neighbours.
function revealCase(id) {
  const position = selection.indices.indexOf(caseIndices.get(id));
  if (position >= 0 && (position < drawnStart || position >= drawnEnd))
    drawRows(position < ROWS_PER_STEP ? 0 : position - PAGE_SIZE, position + PAGE_SIZE, true);
  return findCaseRow(id);
}

// Open only the case that `state` names, and report the parts of the state that match nothing.
function openCase(state) {
  for (const row of $("case-rows").querySelectorAll(".expandable[open]")) { row.open = false; row.replaceChildren(row.firstChild); }
  const row = state.case && revealCase(state.case), isFiltered = !row && caseIndices.has(state.case);
  showLinkErrors("cases", [...listUnknownValues(state), ...(isFiltered ? [["The filters hide the case ", createCaseLink(state.case), "."]] : [])]);
  if (!row) return;
  row.append(createCaseDetails(caseIndices.get(state.case), selection.columns));
  row.open = true;
}

// Create the collapsed row of the case at `index`, with an outcome chip for each backend.
function createCaseRow(index) {
  const item = cases[index];
  const chips = item.cells.map((cell, column) => {
    const outcome = getOutcome(cell), word = cell === null ? "not run" : outcome;
    return h(`span.chip.${outcome}${isUnexpected(cell) ? ".unexpected" : ""}`, { title: `${backendNames[column]}: ${word}` }, createGlyph(outcome),
      h("span.visually-hidden", null, `${backendNames[column]} `),
      h("span.word", null, word, isUnexpected(cell) && h("span.visually-hidden", null, " unexpected")));
  });
  const toggleCase = (event) => {
    event.preventDefault();
    const { top } = row.getBoundingClientRect();
    updateState({ case: row.open ? "" : item.id, at: "cases" });
    scrollBy(0, row.getBoundingClientRect().top - top);  // A case above it may have closed.
    row.firstChild.focus();
  };
  const name = h("span.name", null, item.id, index in data.suspects && h("small", null, " suspect"));
  const row = h("details.expandable", { "data-case": item.id }, h("summary", { onclick: toggleCase }, name, chips));
  return row;
}

// Draw the table of causes of `backend`, or of all backends.
function drawCauses({ causes: backend, cause_outcome: outcome }) {
  const causes = data.causes.filter((cause) => (!backend || cause.backend === backend) && (!outcome || cause.outcome === outcome));
  const rows = causes.map((cause) => [
    h("a", { href: formatCasesHash({ backend: cause.backend, outcome: cause.outcome, cause: cause.text }) }, formatCount(cause.cases.length, "case")),
    cause.backend, createChip(cause.outcome), cause.text]);
  showLinkErrors("causes", [["backend", backend, backendNames], ["outcome", outcome, data.outcomes]]
    .filter(([, value, known]) => value && !known.includes(value)).map((item) => describeUnknownValue(...item)));
  $("cause-table").replaceChildren(rows.length ? createTable(["Cases", "Backend", "Outcome", "Cause"], rows, MAX_CAUSES, `causes ${backend} ${outcome}`) : h("p.hint", null, "There is none."));
}

for (const id of ["backend", "cause-backend"]) addOptions(id, backendNames);
addOptions("versus", backendNames, "none");
for (const id of ["outcome", "versus-outcome"]) addOptions(id, data.outcomes);
addOptions("cause-outcome", data.outcomes.filter((outcome) => outcome !== "pass"));
addOptions("suite", suiteNames);
$("clear").onclick = () => updateState(Object.fromEntries([...Object.keys(FILTERS), "case"].map((key) => [key, ""])));
$("more").onclick = () => {
  const last = $("case-rows").lastChild;
  drawRows(drawnStart, drawnEnd + ROWS_PER_STEP);
  last.nextSibling.firstChild.focus();
};
$("earlier").onclick = () => {
  const first = $("case-rows").firstChild;
  drawRows(Math.max(0, drawnStart - ROWS_PER_STEP), drawnEnd);
  first.previousSibling.firstChild.focus();
};
$("case-list").style.setProperty("--columns", backends.length);
$("case-list").classList.toggle("many", backends.length > 9);
$("case-head").append(h("span", null, "Case"), ...backendNames.map((name) => h("span", null, name)));
if (backends.length > 9) $("case-key").append(...data.outcomes.map((outcome) => createChip(outcome)));
watchState(Object.keys(FILTERS), filterCases);
watchState([...Object.keys(FILTERS), "case"], openCase);
watchState(["causes", "cause_outcome"], drawCauses);
