// Draws an ErrorMap: its patterns, a heat map, the wrong share along each axis, and the values around the worst.

const TOLERANCE_LEVEL = 64, LEVELS_PER_OCTAVE = 4, INFINITE_LEVEL = 255;  // As in records/evidence.py.
const PRIVATE_LEVEL_STEP = 12;  // As in reports/privacy.py.
const SHADE_COUNT = 4, VECTOR_ROW_LENGTH = 64;
const decodeBytes = (text = "") => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const formatIndices = (first, count, length) => (Math.min(count, length - first) > 1 ? `${first}–${Math.min(first + count, length) - 1}` : `${first}`);
const unravelIndex = (index, shape) => shape.map((length, axis) => Math.floor(index / shape.slice(axis + 1).reduce((a, b) => a * b, 1)) % length);

// Return the upper bound of `level` in `map`. That of the highest level is the worst error, as the message gives it.
function formatLevel(map, level) {
  const bound = 2 ** ((level - TOLERANCE_LEVEL) / LEVELS_PER_OCTAVE);
  return map.max_ratio && bound >= 0.99 * map.max_ratio ? formatMagnitude(map.max_ratio, 3) : formatMagnitude(bound);
}

// Return the colour scale of the `levels` of `map`: a function from a level to its class, and the legend's classes and labels.
// If no level is wrong, the shades span the largest errors, so that their pattern still shows.
function makeShades(map, levels) {
  const finite = levels.filter((level) => level && level < INFINITE_LEVEL), high = Math.max(0, ...finite);
  const isWrong = map.has_tolerance && levels.some((level) => level > TOLERANCE_LEVEL), unit = map.has_tolerance ? "×" : "";
  const low = isWrong ? TOLERANCE_LEVEL : high - SHADE_COUNT * (map.window ? LEVELS_PER_OCTAVE / 2 : PRIVATE_LEVEL_STEP), prefix = isWrong ? "wrong" : "near";
  const step = Math.max(1, Math.ceil((high - low) / SHADE_COUNT)), shadeCount = finite.length ? Math.max(0, Math.ceil((high - low) / step)) : 0;
  const getShadeClass = (index) => `${prefix}-${SHADE_COUNT - shadeCount + index}`;
  const getClass = (level) => (level === INFINITE_LEVEL ? "infinite" : level > Math.max(0, low) ? getShadeClass(Math.ceil((level - low) / step) - 1) : "within");
  const legend = [
    ["within", isWrong ? "right" : finite.length ? `up to ${formatLevel(map, low)}${unit}` : "equal"],
    ...range(shadeCount).map((index) => [getShadeClass(index), `up to ${formatLevel(map, Math.min(high, low + step * (index + 1)))}${unit}`]),
    ["infinite", finite.length ? "wrong, with no tolerance that applies" : "wrong"],
  ];
  const usedClasses = new Set(Array.from(levels, getClass));
  return { getClass, legend: legend.filter(([className]) => usedClasses.has(className)) };
}

// Create the heat map of `map`: a panel for each index of the axes outside its plane.
function createHeatMap(map) {
  const { shape, steps, plane } = map, levels = decodeBytes(map.levels), shades = makeShades(map, levels);
  const counts = shape.map((length, axis) => Math.ceil(length / steps[axis])), isVector = plane.length === 1;
  const columnCount = isVector ? Math.min(VECTOR_ROW_LENGTH, counts[plane[0]]) : counts[plane[1]], rowCount = isVector ? Math.ceil(counts[plane[0]] / columnCount) : counts[plane[0]];
  const formatCell = (index, hiddenAxes = []) => `[${index.map((at, axis) => (hiddenAxes.includes(axis) ? ":" : formatIndices(at * steps[axis], steps[axis], shape[axis]))).join(", ")}]`;
  const cells = range(levels.length).map((flatIndex) => {
    const index = unravelIndex(flatIndex, counts), last = index[plane.at(-1)];
    return { index, level: levels[flatIndex], row: isVector ? Math.floor(last / columnCount) : index[plane[0]], column: last % columnCount };
  });
  const panels = [...Map.groupBy(cells, (cell) => formatCell(cell.index, plane))];
  const maxWidth = panels.length > 8 ? 104 : panels.length > 2 ? 136 : 600 / panels.length, getCellSize = (space, count) => Math.max(2, Math.min(22, space / count));
  const cellWidth = getCellSize(maxWidth, columnCount), cellHeight = Math.min(Math.max(cellWidth, 8 / rowCount), getCellSize(240, rowCount));
  const unit = map.has_tolerance ? "the tolerance" : "the root mean square of the expected values";
  const readout = h("p.readout", null, `Point at a cell for its index. ${isVector ? `It runs along axis ${plane[0]}` : `Rows are axis ${plane[0]}, and columns axis ${plane[1]}`}.`);
  const createPanel = ([label, panelCells]) => {
    const showCell = (event) => {
      const box = event.currentTarget.getBoundingClientRect();
      const column = Math.floor((event.clientX - box.left) / box.width * columnCount), row = Math.floor((event.clientY - box.top) / box.height * rowCount);
      const cell = panelCells.find((item) => item.row === row && item.column === column);
      if (cell) readout.textContent = `${formatCell(cell.index)}: ${!cell.level ? (map.window ? "no error" : "right") : cell.level === INFINITE_LEVEL ? "wrong" : `up to ${formatLevel(map, cell.level)} times ${unit}`}`;
    };
    const paths = [...Map.groupBy(panelCells, (cell) => shades.getClass(cell.level))].map(([className, members]) => h(`svg:path.${className}`, { d: members.map((cell) => `M${cell.column},${cell.row}h1v1h-1z`).join("") }));
    const grid = Math.min(cellWidth, cellHeight) >= 8 && h("svg:path.cell-grid", { d: [...range(columnCount).map((x) => `M${x},0V${rowCount}`), ...range(rowCount).map((y) => `M0,${y}H${columnCount}`)].join("") });
    return h("div.heat-panel", null, h("svg:svg", {
      viewBox: `0 0 ${columnCount} ${rowCount}`, preserveAspectRatio: "none", width: Math.round(cellWidth * columnCount), height: Math.round(cellHeight * rowCount),
      role: "img", "aria-label": `The error in ${map.output}${label}`, onpointermove: showCell, onpointerdown: showCell,
    }, paths, grid), panels.length > 1 && h("small", null, label));
  };
  const pooling = steps.some((step) => step > 1) ? `. A cell has the worst of ${steps.filter((step) => step > 1).join(" × ")} values` : "";
  return h("figure.heat-map", null, h("figcaption", null, (levels.some((level) => level && level < INFINITE_LEVEL) ? `The error, as a multiple of ${unit}` : "The wrong values") + pooling), h("div.heat-panels", null, panels.map(createPanel)),
    h("ul.legend", null, shades.legend.map(([className, label]) => h(`li.${className}`, null, h("i"), label))), readout);
}

// Create a bar chart for each long axis of `map`, of the share of wrong values at each index.
function createProfiles({ shape, profiles = [] }) {
  const charts = profiles.map(decodeBytes).map((shares, axis) => shape[axis] > 1 && h("div", null,
    h("svg:svg", { viewBox: `0 0 ${shares.length} 255`, preserveAspectRatio: "none", role: "img", "aria-label": `The share of wrong values along axis ${axis}` },
      h("svg:path", { d: Array.from(shares, (share, index) => (share ? `M${index + 0.05},255v-${Math.max(20, share)}h.9V255z` : "")).join("") })),
    h("small", null, h("span", null, "0"), `axis ${axis}`, h("span", null, shape[axis] - 1)))).filter(Boolean);
  return charts.length > 1 && h("figure.profiles", null, h("figcaption", null, "The share of wrong values at each index"), h("div", null, charts));
}

// Create the table of the values around the worst one, with each actual value above the expected one.
function createValueTable({ window: { start, actual, expected, levels: encodedLevels }, plane, has_tolerance: hasTolerance }) {
  const levels = decodeBytes(encodedLevels), columnCount = actual[0].length, hasRows = plane.length > 1;
  const createCell = (row, column) => {
    const isWrong = hasTolerance && levels[row * columnCount + column] > TOLERANCE_LEVEL;
    return h(isWrong ? "td.differs" : "td", null, h("b", null, actual[row][column]), h("span", null, h("span.visually-hidden", null, isWrong ? " is wrong, expected " : " expected "), expected[row][column]));
  };
  const location = start.length ? `, in [${start.map((at, axis) => (plane.includes(axis) ? ":" : at)).join(", ")}]` : "";
  return h("figure.values", null, h("figcaption", null, h("b", null, "Actual"), ` (top) and expected (bottom) values${levels.some(Boolean) ? ", around the worst one" : ""}${location}`),
    createScroller("value-table", "Actual and expected values", h("table", null,
      start.length > 0 && h("thead", null, h("tr", null, hasRows && h("td"), range(columnCount).map((column) => h("th", { scope: "col" }, start[plane.at(-1)] + column)))),
      h("tbody", null, range(actual.length).map((row) => h("tr", null,
        hasRows && h("th", { scope: "row" }, start[plane[0]] + row), range(columnCount).map((column) => createCell(row, column))))))));
}

// Create the line that sets the actual type and shape against the expected ones, with the differing parts marked.
function createTypeComparison({ actual_type: actual, expected_type: expected, shape = [], levels }) {
  const [actualParts, expectedParts] = [actual, expected].map((text) => text.split(/([[,\]])/));
  const createType = (parts, others) => h("code", null, parts.map((part, index) => (index % 2 || part === others[index] ? part : part && h("mark", null, part))));
  const isSameShape = actual.slice(actual.indexOf("[")) === expected.slice(expected.indexOf("["));
  const getSize = (parts) => parts.filter((part, index) => index && /^\d+$/.test(part)).reduce((size, part) => size * part, 1);
  const areTensors = [actual, expected].every((text) => text.endsWith("]"));
  const note = isSameShape || !levels ? "" : !areTensors ? " Their values are compared in order." : getSize(actualParts) === getSize(expectedParts)
    ? " The values are compared in row-major order, in the expected shape." : ` Only the overlap, [${shape.join(",")}], is compared.`;
  return h("p.types", null, "Actual ", createType(actualParts, expectedParts), ", expected ", createType(expectedParts, actualParts), ".", note);
}

// Create everything that the page shows of `errorMap`.
function createErrorMap(errorMap) {
  const map = { shape: [], plane: [], has_tolerance: true, location_patterns: [], value_patterns: [], ...errorMap };
  const patterns = [...map.location_patterns, ...map.value_patterns], hasSameType = map.actual_type === map.expected_type;
  const context = map.call ? `in ${map.call}` : map.data_set ? `data set ${map.data_set}` : "";
  const isWrongOverall = hasSameType && map.levels && !map.profiles;
  const hasError = decodeBytes(map.levels).some((level) => level > (hasSameType ? 0 : TOLERANCE_LEVEL));
  return h("div.error-map", null,
    h("h4", null, `${map.is_segment ? "The first wrong segment’s output" : "Output"} ${map.output}${map.part ?? ""}`, h("small", null, ` ${[hasSameType && map.expected_type, context].filter(Boolean).join(", ")}`)),
    !hasSameType && createTypeComparison(map),
    isWrongOverall && h("p.hint", null, "No single value is beyond a limit. The error of the tensor, or of a slice, is too large as a whole."),
    patterns.length > 0 && h("ul.patterns", null, patterns.map((text) => h("li", null, text))),
    hasError && map.shape.some((length) => length > 1) && [createHeatMap(map), createProfiles(map)],
    map.window ? createValueTable(map) : map.levels && h("p.hint", null, "The values are hidden, since they may reveal a user’s weights or inputs. A run with ", h("code.flag", null, "--show-values"), " records them."));
}
