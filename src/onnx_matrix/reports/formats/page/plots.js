// Logarithmic plots of errors.

const MAX_DECADE = 4, MIN_DECADE = -20, MAX_SERIES_COLOURS = 5;

// Return the axis labels for the positive `values`, and a function from a value to its height from 0 to 1.
// A positive value always has a visible height.
function makeLogScale(values) {
  const decades = values.filter((value) => value > 0).map(Math.log10);
  const top = Math.min(MAX_DECADE, decades.reduce((high, decade) => Math.max(high, Math.ceil(decade)), 0));
  const lowest = Math.max(MIN_DECADE, decades.reduce((low, decade) => Math.min(low, Math.floor(decade) - 1), -8));
  const bottom = lowest - (top - lowest) % 2;
  return {
    labels: [top, (top + bottom) / 2, bottom].map((decade) => (decade ? `1e${decade}` : "1")),
    getHeight: (value) => (value > 0 ? Math.min(1, Math.max(0.02, (Math.log10(value) - bottom) / (top - bottom))) : 0),
  };
}

// Create a plot of `shapes`, whose x runs from 0 to `width` and whose y from 0 at the top to 1.
function createPlot(label, scale, width, xLabels, shapes) {
  const createAxis = (className, labels) => h(`div.${className}`, { "aria-hidden": "true" }, labels.map((text) => h("span", null, text)));
  return h("div.plot", null, createAxis("axis", scale.labels),
    h("svg:svg", { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label }, h("svg:path.grid", { d: `M0,.5H${width}` }), shapes),
    createAxis("x-axis", xLabels));
}

// Create a plot of the `totalKey` and the own error of each of `rows`, with the row at `markedIndex` marked.
function createErrorPlot(label, rows, totalKey, markedIndex) {
  const values = rows.flatMap((row) => [row[totalKey], row.own]), scale = makeLogScale(values);
  if (!values.some(Boolean)) return h("p.zeros", null, `The error is 0 in ${rows.length > 1 ? `all ${formatNumber(rows.length)} tensors` : "its one tensor"}.`);
  const getOutline = (key) => `M0,1${rows.map((row, index) => `V${1 - scale.getHeight(row[key])}H${index + 1}`).join("")}V1`;
  return createPlot(label, scale, rows.length, [rows[0].tensor, rows.at(-1).tensor], [
    h("svg:path.total-error", { d: getOutline(totalKey) }), h("svg:path.local-error", { d: getOutline("own") }),
    markedIndex >= 0 && h("svg:path.first", { d: `M${markedIndex + 0.5},0V1` })]);
}

// Create the plot of a decoder's KL divergence at each token position, with a line for each mode.
function createDivergencePlot({ case: id, backend, against, series }) {
  const values = series.flatMap((item) => item.kl), scale = makeLogScale(values);
  if (!values.some(Boolean)) return h("p.zeros", null, `The KL divergence from ${against} is 0 at every position.`);
  const width = 2 * Math.ceil(Math.max(1, ...series.flatMap((item) => item.positions)) / 2);
  const getClass = (index) => `series-${index % MAX_SERIES_COLOURS}`;
  const lines = series.map(({ positions, kl }, index) => {
    const points = positions.map((position, at) => `${position},${1 - scale.getHeight(kl[at])}`);
    return h(`svg:g.${getClass(index)}`, null, h("svg:path.line", { d: `M${points.join("L")}` }), h("svg:path.dots", { d: points.map((point) => `M${point}h0`).join("") }));
  });
  const describeSeries = ({ mode, positions, kl }) => `${mode}: at most ${formatMagnitude(Math.max(...kl))}, at position ${positions[kl.indexOf(Math.max(...kl))]}`;
  return h("figure.divergence", null, h("figcaption", null, `KL divergence from ${against} at each token position, in nats`),
    createPlot(`The KL divergence of ${id} on ${backend} along its tokens`, scale, width, ["position 0", width / 2, width], lines),
    h("ul.legend", null, series.map((item, index) => h(`li.${getClass(index)}`, null, h("i"), describeSeries(item)))));
}
