// The content of an open case: each backend's result and evidence, beside the graph.

const quoteForShell = (word) => `'${word.replaceAll("'", `'"'"'`)}'`;
const OUTCOME_RANKS = { mismatch: 1, crash: 2, timeout: 2, flaky: 2, error: 3, pass: 6, skipped: 7 };
const DEFAULT_RANK = 4;

// Create the result of the case `item` on the backend in `column`.
function createResult(item, column) {
  const cell = item.cells[column], outcome = getOutcome(cell), toleranceRatio = outcome === "pass" && cell[4];
  const pattern = quoteForShell(`^${item.id.replace(/[.^$*+?{}[\]\\|()]/g, "\\$&")}$`);
  const command = texts[item.commands[column]];
  const divergence = data.divergences.find((other) => other.case === item.id && other.backend === backendNames[column]);
  return h(`div.result.${outcome}`, null,
    h("h3", null, `${backendNames[column]}: ${texts[cell[2]] || outcome}`,
      toleranceRatio > 0 && h("small", null, ` Its worst error is ${Number((100 * toleranceRatio).toPrecision(2))}% of what is allowed.`)),
    texts[cell[3]] && h("pre.notes", null, texts[cell[3]]),
    createCommand(command.includes(" --include ") ? command : `${command} --include ${pattern}`),
    divergence && createDivergencePlot(divergence),
    Number.isInteger(cell[5]) && createWithEvidence("div", (getItem) => createWrongOutputs(getItem(cell[5]))));
}

// Create the graphs of the case `item`: those of the failures in `columns`, and those that `layers` has kept.
function createCaseGraphs(item, columns) {
  return createWithEvidence("div.graphs", (getItem) => {
    const failures = columns.filter((column) => Number.isInteger(item.cells[column][5]));
    const references = [
      ...data.layers.filter((other) => other.case === item.id).map((other) => other.graph && { ...other.graph, source: `by layers, on ${other.backend}` }),
      ...failures.map((column) => ({ ...getItem(item.cells[column][5])?.graph, source: backendNames[column] })),
    ].filter((reference) => reference && "index" in reference);
    const isUnlocated = (column) => {
      const { graph, maps } = getItem(item.cells[column][5]) ?? {};
      return graph && maps.length && !maps[0].is_segment && getItem(graph.index)?.title && !data.layers.some((other) => other.case === item.id);
    };
    if (references.length || failures.length) {
      return [createGraphs(references, getItem),
        failures.some(isUnlocated) && h("p.hint", null, "The fault may lie in an earlier node. “onnx-matrix layers” finds the first wrong one, and adds it to this page.")];
    }
    const hasFailure = columns.some((column) => !["pass", "unverified", "skipped"].includes(getOutcome(item.cells[column])));
    return h("p.hint", null, hasFailure ? "No graph was recorded. A run of a valid model by onnx-matrix 0.10 or later records one." : "A graph is recorded only if a backend fails.");
  });
}

// Create the content of the case at `index`, with the backends in `firstColumns` first, and then the worst outcomes.
function createCaseDetails(index, firstColumns) {
  const item = cases[index], agreeingBackends = data.suspects[index];
  const getRank = (column) => (OUTCOME_RANKS[getOutcome(item.cells[column])] ?? DEFAULT_RANK) - 10 * firstColumns.includes(column);
  const columns = range(backends.length).filter((column) => item.cells[column] !== null).sort((a, b) => getRank(a) - getRank(b));
  const tables = data.models.filter((table) => table.is_per_case).map(({ title, headings, rows }) => {
    const caseRows = rows.filter((row) => row[0] === item.id).map((row) => row.slice(1));
    return caseRows.length > 0 && [h("h3", null, title), Object.hasOwn(TABLE_HINTS, title) && h("p.hint", null, TABLE_HINTS[title]), createModelTable(headings.slice(1), caseRows)];
  }).filter(Boolean);
  return h("div.detail-view", null,
    h("div.results", null, h("small", null, `Operators: ${texts[item.ops]}`),
      agreeingBackends && h("p", null, `${agreeingBackends.join(", ")} agree with each other and not with the expected value, so the case itself is suspect.`),
      createResult(item, columns[0])),
    createCaseGraphs(item, columns),
    h("div.results", null, columns.slice(1).map((column) => createResult(item, column))),
    tables.length > 0 && h("div.tables", null, tables));
}
