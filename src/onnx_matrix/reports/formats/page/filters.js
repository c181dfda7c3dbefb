// Which cases the filters in the state select, and what is wrong with a link whose filters select none.

const FILTERS = {
  search: "Search", backend: "Backend", outcome: "Outcome", versus: "Compared with", versus_outcome: "Its outcome", passes: "Passes only on",
  suite: "Suite", view: "Show", operator: "Operator", cause: "Cause", part: "Verdict",
};
const VIEWS = ["unexpected", "disagree", "suspect"];
const suiteNames = [...new Set(cases.map((item) => texts[item.suite]))].filter(Boolean);
let lowercaseTexts = null;

const isComparison = ({ backend, versus }) => backend !== versus && [backend, versus].every((name) => backendNames.includes(name));

// Split `search` into the columns of the backends that it names, and its other words.
function parseSearch(search = "") {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const findColumns = (word) => range(backends.length).filter((column) => [backendNames[column], backendNames[column].split("@")[0]].some((name) => name.toLowerCase() === word));
  return { columns: words.flatMap(findColumns), words: words.filter((word) => !findColumns(word).length) };
}

// Return a set of case indices for each of the filters `cause` and `part` that is active.
function getFilterSets({ cause, backend, part }) {
  const lists = [];
  if (cause) lists.push(data.causes.filter((item) => item.text === cause && (!backend || item.backend === backend)).flatMap((item) => item.cases));
  if (part) lists.push((data.verdict?.parts ?? []).filter((item) => item.text === part).flatMap((item) => item.cases.map((id) => caseIndices.get(id))));
  return lists.map((list) => new Set(list));
}

// Return a function that tells whether the two backends that `state` compares differ on a case as it asks.
// Unless both outcomes are given, exactly one of them must pass.
function makePairFilter({ backend, versus, outcome, versus_outcome: versusOutcome, passes }) {
  const columns = [backend, versus].map((name) => backendNames.indexOf(name));
  return (item) => {
    const [first, second] = columns.map((column) => getOutcome(item.cells[column]));
    return first !== "absent" && second !== "absent" && (outcome || first) === first && (versusOutcome || second) === second
      && (Boolean(outcome && versusOutcome) || (first === "pass") !== (second === "pass"))
      && (!passes || ((first === "pass") !== (second === "pass") && passes === (first === "pass" ? backend : versus)));
  };
}

// Return the indices of the cases that match `state`, and the columns that it selects, if it selects any.
function selectCases(state) {
  const { backend, versus, outcome, suite, view, operator } = state, filterSets = getFilterSets(state);
  const { columns: searchedColumns, words } = parseSearch(state.search), pairFilter = isComparison(state) && makePairFilter(state);
  const chosenColumns = [backend, versus].filter(Boolean).map((name) => backendNames.indexOf(name));
  const columns = range(backends.length).filter((column) => [chosenColumns, searchedColumns].every((list) => !list.length || list.includes(column)));
  lowercaseTexts ??= texts.map((text) => text.toLowerCase());
  const textMatches = words.map((word) => lowercaseTexts.map((text) => text.includes(word)));
  const lowercaseNames = backendNames.map((name) => name.toLowerCase());
  const isCellMatch = (item, column) => {
    const cell = item.cells[column], cellOutcome = getOutcome(cell);
    return cell !== null && (pairFilter || !outcome || cellOutcome === outcome) && (view !== "unexpected" || isUnexpected(cell))
      && (view !== "disagree" || cellOutcome === "mismatch" || (cellOutcome === "pass" && !pairFilter))
      && words.every((word, wordIndex) => item.id.toLowerCase().includes(word) || textMatches[wordIndex][item.ops] || cellOutcome === word
        || textMatches[wordIndex][cell[3]] || lowercaseNames[column].includes(word) || (word === "unexpected" && isUnexpected(cell)));
  };
  const indices = range(cases.length).filter((index) => {
    const item = cases[index];
    return (!suite || texts[item.suite] === suite) && (!operator || texts[item.group] === operator) && filterSets.every((set) => set.has(index))
      && (!pairFilter || pairFilter(item)) && (view !== "disagree" || disagreements.has(index))
      && (view !== "suspect" || data.suspects[index]?.some((name) => !backend || name === backend))
      && columns.some((column) => isCellMatch(item, column));
  });
  return { indices, columns: chosenColumns.length || searchedColumns.length ? columns : [] };
}

// Return a message for each value of `state` that this report does not have.
function listUnknownValues(state) {
  const check = (key, noun, known, isListed = true) => state[key] && !known.includes(state[key]) && describeUnknownValue(noun, state[key], isListed ? known : []);
  return [
    check("backend", "backend", backendNames), check("versus", "backend", backendNames), check("passes", "backend", backendNames),
    check("outcome", "outcome", data.outcomes), check("versus_outcome", "outcome", data.outcomes), check("suite", "suite", suiteNames), check("view", "view", VIEWS),
    check("operator", "case that tests the operator", [...operatorNames], false),
    check("cause", "cause", data.causes.map((cause) => cause.text), false),
    check("part", "statement in a verdict", (data.verdict?.parts ?? []).map((part) => part.text), false),
    state.case && !caseIndices.has(state.case) && describeUnknownValue("case", state.case),
    state.versus && state.versus === state.backend && `${state.backend} is compared with itself. Choose another backend.`,
  ].filter(Boolean);
}
