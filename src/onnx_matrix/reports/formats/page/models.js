// The sections on models and on per-layer errors.

const MAX_DIVERGENCE_PLOTS = 4;
const TABLE_HINTS = {
  "Time and memory": "Each ratio is this row’s figure divided by that of the backend or model under “ratios to”, with its 99% interval in brackets.",
  "Error from the exact answer": "Each error is the worst over all data sets and outputs. The exact answer is computed in float64. The bars are logarithmic, from 1e-8 to 1.",
};

// Create the table of `rows` from the model report. Each model links to its case, and each error has a bar.
function createModelTable(headings, rows, key = null) {
  const createCell = (cell, heading, row) => {
    if (heading === "model" || heading === "decoder") return createCaseLink(cell, backendNames.find((name) => name === row[headings.indexOf("backend")]));
    if (heading === "outcome") return cell && createChip(cell);
    if (heading !== "worst relative L2 error" || Number.isNaN(Number(cell))) return cell;
    return h("span.measure", null, h("i", { style: `--share: ${100 * Math.min(1, Math.max(0, 1 + Math.log10(cell) / 8))}%` }), cell);
  };
  return createTable(headings, rows.map((row) => row.map((cell, column) => createCell(cell, headings[column], row))), PAGE_SIZE, key);
}

// Draw the tables of the model report, and then the divergence of each decoder.
function drawModels() {
  for (const { title, headings, rows } of data.models) {
    const hasHint = Object.hasOwn(TABLE_HINTS, title) && (!headings.includes("ratios to") || rows.some((row) => row[headings.indexOf("ratios to")]));
    $("models").append(h("div", null, h("h3", null, title), hasHint && h("p.hint", null, TABLE_HINTS[title]), createModelTable(headings, rows)));
  }
  if (!data.divergences.length) return;
  const cards = h("div.cards.wide");
  const createCard = (item) => h("div.card", null, h("h4", null, createCaseLink(item.case, item.backend), ` on ${item.backend}`), h("p.hint", null, item.text), createDivergencePlot(item));
  $("models").append(h("div", null, h("h3", null, "Divergence along the tokens"), cards, appendItems(data.divergences, MAX_DIVERGENCE_PLOTS, createCard, cards)));
}

// Draw the plot and the table of `rows`, under `label`. `columns` maps each heading to an error's key, with the total first.
function drawErrors(label, rows, columns) {
  if (!rows.length) return;
  const keys = Object.values(columns);
  const ranked = rows.filter((row) => row[keys[0]] || row.own).sort((a, b) => b.is_beyond_noise - a.is_beyond_noise || b.own - a.own);
  $("layers").append(h("p.hint", null, label), createErrorPlot(label, rows, keys[0], rows.findIndex((row) => row.is_beyond_noise)),
    ranked.length ? createTable(["Tensor", "Operator", ...Object.keys(columns)],
      ranked.map((row) => [row.tensor, row.op, ...keys.map((key) => row[key] && row[key].toPrecision(2))]), 8) : "");
}

// Draw the conclusion of one `comparison` made by `layers`, the errors of each backend, and the loss of a copy.
function drawLayers({ case: id, backend, against, started, conclusion, layers, other, loss, graph }) {
  $("layers").append(h("h3", null, createCaseLink(id), `: ${backend} against ${against}`, h("small", null, ` ${started}`)), h("p", null, conclusion));
  if (graph) {
    const drawGraph = () => details.replaceChildren(details.firstChild, createWithEvidence("div", (getItem) => createGraphs([graph], getItem)));
    const details = h("details.others", { ontoggle: drawGraph }, h("summary", null, "The graph at that tensor"));
    $("layers").append(details);
  }
  for (const side of [{ name: backend, layers }, other].filter(Boolean))
    drawErrors(`The error of ${side.name} along the graph of ${id}`, side.layers, { Error: "error", Inherited: "inherited", Own: "own" });
  if (!loss) return;
  drawErrors(`The loss of ${id} against ${loss.original}`, loss.tensors, { Simulated: "simulated", Exact: "exact", Own: "own" });
  if (loss.keep_float32.length) $("layers").append(h("p", null, "These nodes must stay float32: ", h("code", null, JSON.stringify(loss.keep_float32))));
}

for (const id of ["models", "layers"]) $(id).hidden = !data[id].length;
drawModels();
data.layers.forEach(drawLayers);
