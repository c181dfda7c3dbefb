// Unpacks the graphs, error maps and scripts, which are compressed so that the page opens at once.

const OMITTED = -1;
const OMITTED_MESSAGE = "Its graph and values are left out, to keep this page small. A report of fewer records has them.";
let evidenceLines = null;

// Return a function from an index to its item, which is null if it was left out.
async function loadEvidence() {
  evidenceLines ??= new Response(new Blob([decodeBytes($("evidence").textContent)]).stream().pipeThrough(new DecompressionStream("deflate"))).text().then((text) => text.split("\n"));
  const lines = await evidenceLines;
  return (index) => (index === OMITTED ? null : JSON.parse(lines[index]));
}

// Create an element that is busy until `draw`, which takes the function of `loadEvidence`, has returned its children.
function createWithEvidence(tag, draw) {
  const element = h(tag, { "aria-busy": "true" });
  loadEvidence().then((getItem) => {
    element.append(...h("div", null, draw(getItem)).childNodes);
    element.removeAttribute("aria-busy");
  });
  return element;
}

// Create the drawing of each distinct graph in `references`, with the marks of all that refer to it.
// A reference has the `index` of its graph, its marked `nodes` and `tensors`, and may have a `source` for its caption.
function createGraphs(references, getItem) {
  const groups = [...Map.groupBy(references, (reference) => reference.index)];
  return groups.map(([index, members]) => {
    const graph = getItem(index), marks = { nodes: members.flatMap((item) => item.nodes), tensors: members.flatMap((item) => item.tensors) };
    const sources = groups.length > 1 ? members.map((item) => item.source).filter(Boolean).join(", ") : "";
    return graph ? createGraph(graph, marks, `${graph.title || "The graph"}${sources && ` (${sources})`}`) : h("p.hint", null, OMITTED_MESSAGE);
  });
}

// Create the error maps of the stored result `item`, and the list of its other wrong outputs.
function createWrongOutputs(item) {
  if (!item) return h("p.hint", null, OMITTED_MESSAGE);
  const unlistedCount = item.other_count - item.others.length;
  return [item.maps.map(createErrorMap), item.others.length > 0 && h("details.others", null, h("summary", null, `${formatCount(item.other_count, "other wrong output")}`),
    h("pre", null, item.others.join("\n"), unlistedCount > 0 && `\nand ${formatNumber(unlistedCount)} more`))];
}
