// Draws a GraphSummary as layers of boxes, from the inputs down to the outputs.

const CHARACTER_WIDTH = 6.7, LINE_HEIGHT = 15, MAX_LINE_LENGTH = 40, BOX_PADDING = 8, BOX_GAP = 14, LAYER_GAP = 26;
const MIN_GRAPH_SCALE = 0.75, LAYOUT_SWEEPS = 4, MAX_COLUMN_WIDTH = 600;

// Return `text` as lines that fit a box, each with `className`.
function wrapLine(text, className = "detail") {
  const pattern = new RegExp(`.{1,${MAX_LINE_LENGTH}}$|.{${MAX_LINE_LENGTH / 2},${MAX_LINE_LENGTH - 1}}[ /]|.{1,${MAX_LINE_LENGTH}}`, "gsu");
  return (text.match(pattern) ?? []).map((line) => ({ text: line, className }));
}

const describeTensor = ({ name, type, values }) => `${name}${type ? `: ${type}` : ""}${values ? ` = ${values}` : ""}`;

// Return a box for each node of `graph` and for each value that enters it. A box's `sources` are the boxes that it reads.
function makeBoxes({ nodes = [], tensors = [] }, marks) {
  const boxes = [], producers = new Map();
  const addBox = (className, lines, sources = []) => {
    const width = 2 * BOX_PADDING + CHARACTER_WIDTH * Math.max(...lines.map((line) => line.text.length));
    return boxes[boxes.push({ className, lines, sources, width, height: LINE_HEIGHT * lines.length + BOX_PADDING }) - 1];
  };
  const getProducer = (index) => {
    const isInput = tensors[index].role === "input";
    if (!producers.has(index)) producers.set(index, addBox(isInput ? "input" : "outside", wrapLine(`${isInput ? "input" : "…"} ${describeTensor(tensors[index])}`, "tensor")));
    return producers.get(index);
  };
  nodes.forEach(({ op, name, inputs = [], outputs = [], attributes = [] }, nodeIndex) => {
    const operands = [...new Set(inputs)].filter((index) => index !== null), isConstant = (index) => tensors[index].role === "constant";
    const isWrong = (index) => marks.tensors.includes(index), isNamed = marks.nodes.includes(nodeIndex);
    const lines = [
      wrapLine(op, "op"), name ? wrapLine(`name = ${name}`) : [],
      wrapLine(`(${inputs.map((index) => tensors[index]?.name ?? "–").join(", ")})`),
      attributes.map((text) => wrapLine(text, "attribute")),
      operands.filter(isConstant).map((index) => wrapLine(describeTensor(tensors[index]))),
      outputs.map((index) => wrapLine(`→ ${tensors[index].role === "output" ? "output " : ""}${describeTensor(tensors[index])}${isWrong(index) ? " (wrong)" : ""}`, isWrong(index) ? "fault" : "tensor")),
      isNamed ? wrapLine("(named in the message)", "fault") : [],
    ].flat(2);
    const box = addBox(isNamed || outputs.some(isWrong) ? "node.marked" : "node", lines, [...new Set(operands.filter((index) => !isConstant(index)).map(getProducer))]);
    for (const index of outputs) producers.set(index, box);
  });
  return boxes;
}

// Give each of `boxes` an `x` for its center and a `y` for its top. Return the edges, as lists of boxes and waypoints, and the size.
function layOutBoxes(boxes) {
  for (const box of boxes) box.layer = Math.max(0, ...box.sources.map((source) => source.layer + 1));
  for (const box of boxes.toReversed()) {
    const consumers = boxes.filter((other) => other.sources.includes(box));
    if (consumers.length && box.sources.length <= 1) box.layer = Math.min(...consumers.map((other) => other.layer)) - 1;
  }
  const edges = boxes.flatMap((box) => box.sources.map((source) => {
    source.waypoints ??= [];  // Edges from one box share a lane.
    return [source, ...range(box.layer - source.layer - 1).map((step) => source.waypoints[step] ??= { layer: source.layer + step + 1, width: 0, height: 0 }), box];
  }));
  const items = [...new Set([...boxes, ...edges.flat()])];
  for (const item of items) Object.assign(item, { above: new Set(), below: new Set(), x: 0 });
  for (const edge of edges) edge.slice(1).forEach((item, index) => { item.above.add(edge[index]); edge[index].below.add(item); });
  const layers = Object.values(Object.groupBy(items, (item) => item.layer));
  // Move each item of `layer` towards the mean of its neighbours on `side`. Overlapping ones merge into a block that moves as one.
  const placeLayer = (layer, side) => {
    for (const item of layer) item.targetX = item[side].size ? sum([...item[side]].map((other) => other.x)) / item[side].size : item.x;
    const blocks = [];
    for (const item of layer.sort((a, b) => a.targetX - b.targetX)) {
      let block = { items: [item], width: item.width + BOX_GAP, left: item.targetX - (item.width + BOX_GAP) / 2 };
      while (blocks.length && blocks.at(-1).left + blocks.at(-1).width > block.left) {
        const before = blocks.pop(), merged = [...before.items, ...block.items];
        block = { items: merged, width: before.width + block.width, left: (before.left * before.items.length + (block.left - before.width) * block.items.length) / merged.length };
      }
      blocks.push(block);
    }
    for (let { items: members, left } of blocks) for (const item of members) { item.x = left + (item.width + BOX_GAP) / 2; left += item.width + BOX_GAP; }
  };
  for (const _ of range(LAYOUT_SWEEPS)) {
    for (const layer of layers.toReversed()) placeLayer(layer, "below");
    for (const layer of layers) placeLayer(layer, "above");
  }
  const left = Math.min(...items.map((item) => item.x - item.width / 2)) - BOX_PADDING;
  let top = BOX_PADDING;
  for (const layer of layers) {
    const bottom = top + Math.max(...layer.map((item) => item.height));
    for (const item of layer) Object.assign(item, { x: item.x - left, y: top, layerBottom: bottom });
    top = bottom + LAYER_GAP;
  }
  return { edges, width: Math.max(...items.map((item) => item.x + item.width / 2)) + BOX_PADDING, height: top - LAYER_GAP + BOX_PADDING };
}

// Create the path of `edge`, which ends in an arrow on the side of its target that is nearest to its source.
function createEdge(edge) {
  const target = edge.at(-1), entries = [...target.above].sort((a, b) => a.x - b.x);
  const endX = target.x + Math.min(24, target.width / entries.length) * (entries.indexOf(edge.at(-2)) - (entries.length - 1) / 2);
  const segments = edge.slice(1).map((item, index) => {
    const from = edge[index], x = item === target ? endX : item.x, middle = item.y - LAYER_GAP / 2;
    return `V${from.layerBottom}C${from.x},${middle} ${x},${middle - 4} ${x},${item.y}`;
  });
  return h("svg:path.edge", { d: `M${edge[0].x},${edge[0].y + edge[0].height}${segments.join("")}m-3,-5l3,5l3,-5` });
}

// Create the drawing of `graph` under `caption`, followed by those of its nodes' bodies.
function createGraph(graph, marks, caption) {
  const nodes = graph.nodes ?? [], boxes = makeBoxes(graph, marks);
  const count = `${nodes.length < graph.node_count ? `${nodes.length} of ` : ""}${formatCount(graph.node_count ?? 0, "node")}`;
  const figure = h("figure.graph", null, h("figcaption", null, caption, h("small", null, ` ${count}`)));
  if (!boxes.length) return figure;
  const { edges, width, height } = layOutBoxes(boxes);
  const createBox = (box) => h(`svg:g.${box.className}`, { transform: `translate(${box.x - box.width / 2},${box.y})` },
    h("svg:rect", { width: box.width, height: box.height, rx: 6 }),
    box.lines.map((line, index) => h(`svg:text.${line.className}`, { x: BOX_PADDING, y: LINE_HEIGHT * (index + 1) }, line.text)));
  const scroller = createScroller("drawing", caption,
    h("svg:svg", { viewBox: `0 0 ${width} ${height}`, style: `max-width: ${width}px; min-width: ${MIN_GRAPH_SCALE * width}px` }, edges.map(createEdge), boxes.map(createBox)));
  // Once it has a size, scroll to the first marked node, or else to the first box.
  const observer = new ResizeObserver(() => {
    const box = (scroller.querySelector(".marked") ?? scroller.querySelector("g")).getBoundingClientRect(), view = scroller.getBoundingClientRect();
    if (!view.width) return;
    scroller.scrollBy((box.left + box.right - view.left - view.right) / 2, (box.top + box.bottom - view.top - view.bottom) / 2);
    observer.disconnect();
  });
  observer.observe(scroller);
  figure.append(scroller);
  figure.classList.toggle("wide", width > MAX_COLUMN_WIDTH);
  return [figure, nodes.map((node) => (node.bodies ?? []).map((body) => createGraph(body, { nodes: [], tensors: [] }, `${body.title} of ${node.name || node.op}`)))];
}
