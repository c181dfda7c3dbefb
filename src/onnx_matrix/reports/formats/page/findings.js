// The findings of `fuzz`, each with its graph, its script and its bug report.

// Create the file `name` with `text`, and a button that copies it.
function createFile(name, text, note) {
  const content = h("pre", null, text);
  return h("figure.file", null, h("figcaption", null, createCopyButton(content, `Copy ${name}`), h("small", null, ` ${note}`)), createScroller("text", name, content));
}

// Create the content of an open `finding`.
function createFindingDetails(finding) {
  return createWithEvidence("div.detail-view", (getItem) => {
    const item = getItem(finding.evidence), directory = `fuzz/${finding.id}`;
    if (!item) return h("p.hint", null, OMITTED_MESSAGE);
    const scriptNote = item.reads_files ? `It also reads the files in ${directory}.` : "It exits 0 on a correct runtime, and needs no other file.";
    const reason = item.is_public ? "are too large for this page" : "are left out, since the graph may be from a user’s model and hold its weights";
    return [
      h("div.results", null, h("h3", null, "What happens"), finding.optimizer && h("p", null, `The optimiser that causes it is ${finding.optimizer}.`), h("pre.notes", null, item.notes), createWrongOutputs(item),
        item.script ? createFile("repro.py", item.script, scriptNote) : h("p.hint", null, `The script and its values ${reason}. They are in ${directory}.`),
        item.report && createFile("report.md", item.report, "The bug report, in Markdown.")),
      h("div.graphs", null, item.graph && createGraphs([item.graph], getItem))];
  });
}

// Create the collapsed row of `finding`.
function createFindingRow(finding) {
  const toggleFinding = (event) => {
    event.preventDefault();
    updateState({ finding: row.open ? "" : finding.id, at: "findings" });
  };
  const row = h("details.expandable", null, h("summary", { onclick: toggleFinding },
    h("span.name", null, finding.name), createChip(finding.outcome), h("span", null, finding.backend), h("small", null, `${finding.ops}: ${finding.text}`)));
  return row;
}

// Open only the finding `id`.
function openFinding({ finding: id }) {
  const index = data.findings.findIndex((finding) => finding.id === id), row = $("finding-rows").children[index];
  showLinkErrors("findings", id && !row ? [describeUnknownValue("finding", id)] : []);
  for (const other of $("finding-rows").children) other.open = other === row;
  row?.replaceChildren(row.firstChild, createFindingDetails(data.findings[index]));
}

$("findings").hidden = !data.findings.length;
$("finding-rows").append(...data.findings.map(createFindingRow));
watchState(["finding"], openFinding);
