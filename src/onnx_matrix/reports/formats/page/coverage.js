// Which of a backend's optimisers and kernels the cases reached.

// Create the row of one kind of feature, which opens to list the names that were never reached.
function createCoverageRow({ kind, reached, unreached }) {
  const total = reached.length + unreached.length, list = h("ul.names");
  const ontoggle = () => {
    if (!list.hasChildNodes()) row.append(h("p.hint", null, unreached.length ? `${formatNumber(unreached.length)} never reached:` : "Each was reached."),
      list, appendItems(unreached, PAGE_SIZE, (name) => h("li", null, name), list) || "");
    row.ontoggle = null;
  };
  const row = h("details", { ontoggle }, h("summary", null, h("span.name", null, kind),
    h("span", null, `${formatNumber(reached.length)} of ${formatNumber(total)} (${formatPercent(reached.length, total)})`),
    h("span.bar", { "aria-hidden": "true" }, reached.length > 0 && h("i.pass", { style: `flex: ${reached.length}` }), unreached.length > 0 && h("i.unsupported", { style: `flex: ${unreached.length}` }))));
  return row;
}

$("coverage").hidden = !data.coverage.length;
for (const { title, traced_count: tracedCount, untraced_count: untracedCount, kinds } of data.coverage) {
  const failures = untracedCount ? `, and ${formatNumber(untracedCount)} that could not be traced` : "";
  $("coverage").append(h("h3", null, title, h("small", null, ` from ${formatCount(tracedCount, "traced model")}${failures}`)), h("div.panel.rows", null, kinds.map(createCoverageRow)));
}
