// The heat map of operators.

const groups = [...Map.groupBy(cases.keys(), (index) => texts[cases[index].group])]
  .map(([name, members]) => {
    const casesByBackend = backends.map((_, column) => Object.groupBy(members, (index) => getOutcome(cases[index].cells[column])));
    return { name, cases: members, casesByBackend };
  })
  .sort((a, b) => a.name.startsWith("(") - b.name.startsWith("(")
    || a.name.includes(".") - b.name.includes(".") || a.name.localeCompare(b.name));
const operatorNames = new Set(groups.map((group) => group.name));
const hasWrongOutcome = (casesByOutcome) => casesByOutcome.mismatch || casesByOutcome.crash || casesByOutcome.timeout || casesByOutcome.flaky;

// Create the cell of the operator `group` for the backend in `column`, which links to its cases.
function createHeatCell(group, column) {
  const casesByOutcome = group.casesByBackend[column], countCases = (outcome) => casesByOutcome[outcome]?.length ?? 0;
  const passCount = countCases("pass"), runCount = group.cases.length - countCases("absent") - countCases("skipped");
  const tone = hasWrongOutcome(casesByOutcome) ? "mismatch" : casesByOutcome.error ? "error" : passCount ? "pass" : casesByOutcome.unverified ? "unverified" : "unsupported";
  const opacityPercent = { pass: 6 + 26 * passCount / runCount, mismatch: 34, error: 24, unverified: 9, unsupported: 9 }[tone];
  const marks = ["mismatch", "crash", "timeout", "flaky", "error"].filter(countCases).slice(0, 2).map((outcome) => GLYPHS[outcome]).join("");
  const mark = marks && `${marks} `;
  const countsText = Object.keys(casesByOutcome).map((outcome) => `${countCases(outcome)} ${outcome}`).join(", ");
  const label = `${group.name} on ${backendNames[column]}: ${countsText}`;
  return h("td", { "data-heading": backendNames[column] }, h(`a.${tone}`,
    { style: `--share: ${opacityPercent}%`, tabindex: -1, title: label, "aria-label": label, href: formatCasesHash({ backend: backendNames[column], operator: group.name }) },
    !runCount ? "·" : countCases("unverified") === runCount ? "?" : `${mark}${passCount}/${runCount}`));
}

let heatMapWidth = 0;

// Draw the operators whose name contains the words of `find`, and only those with a wrong outcome if `wrong` is set.
function drawHeatMap({ find = "", wrong }) {
  const { columns, words } = parseSearch(find);
  const visibleGroups = groups.filter((group) => words.every((word) => group.name.toLowerCase().includes(word))
    && (!wrong || group.casesByBackend.some((counts, column) => (!columns.length || columns.includes(column)) && hasWrongOutcome(counts))));
  heatMapWidth = $("heat").offsetWidth;
  const tableCount = Math.max(1, Math.floor(heatMapWidth / (190 + 70 * backends.length)));
  const rowCount = Math.max(8, Math.ceil(visibleGroups.length / tableCount));
  $("heat").classList.toggle("stacked", heatMapWidth < 130 + 60 * backends.length);
  $("heat").replaceChildren(visibleGroups.length ? "" : h("p.hint", { role: "status" }, `No operator${words.length ? ` named “${words.join(" ")}”` : ""} has ${wrong ? "a wrong answer, crash or hang" : "a case"} in this report.`));
  for (let start = 0; start < visibleGroups.length; start += rowCount) {
    const table = h("table", null,
      h("thead", null, h("tr", null, ["Operator", ...backendNames].map((name) => h("th", { scope: "col" }, name)))),
      h("tbody", null, visibleGroups.slice(start, start + rowCount).map((group) => h("tr", null,
        h("th", { scope: "row" }, group.name), backends.map((_, column) => createHeatCell(group, column))))));
    table.querySelector("a").tabIndex = 0;
    $("heat").append(table);
  }
}

$("heat").onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -backends.length, ArrowDown: backends.length }[event.key];
  const cells = [...$("heat").querySelectorAll("a")];
  const next = step && !event.altKey && cells[cells.indexOf(event.target) + step];
  if (!next) return;
  event.preventDefault();
  next.focus();
};
const [coverageSummary, missing] = data.operator_coverage.split(" Missing: ");
$("operator-coverage").append(h("summary", null, coverageSummary), missing ? `Missing: ${missing}` : "None is missing.");
watchState(["find", "wrong"], drawHeatMap);
addEventListener("resize", () => heatMapWidth === $("heat").offsetWidth || drawHeatMap(readState()));
