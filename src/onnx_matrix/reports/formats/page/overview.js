// The verdict, the outcomes of each backend, their trend and their environments.

const MAX_VERDICT_CASES = 5;

// Draw the verdict of `qualify`, with its `parts` grouped by kind.
function drawVerdict({ word, title, counts, parts }) {
  document.title = `${word}: ${title}`;
  $("verdict").hidden = false;
  const roles = title.includes(" -> ") && backends.length === 2 ? ["Baseline", "Candidate"] : [];
  const createItem = (part) => {
    const list = h("ul.members"), maxListed = part.kind === "Not compared" ? 0 : MAX_VERDICT_CASES, unlistedCount = part.cases.length - maxListed;
    const isLinked = unlistedCount > 0 && part.cases.some((id) => caseIndices.has(id));
    const createLink = (text) => (isLinked ? h("a", { href: formatCasesHash({ part: part.text }) }, text) : text);
    list.append(...part.cases.slice(0, maxListed).map((id) => h("li", null, createCaseLink(id))));
    if (maxListed && unlistedCount > 0) list.append(h("li", null, createLink(`and ${formatNumber(unlistedCount)} more`)));
    return h("li", null, maxListed ? part.text : createLink(part.text), list.hasChildNodes() && list);
  };
  $("verdict").append(h(`div.panel.${word === "QUALIFIED" ? "pass" : "mismatch"}`, null,
    h("h2", null, word),
    h("p", null, backends.map((backend, column) => `${roles[column] ?? "Backend"}: ${[backend.name, backend.header.environment.version].filter(Boolean).join(", version ")}.`).join(" ") || title),
    h("p.hint", null, counts),
    [...Map.groupBy(parts, (part) => part.kind)].map(([kind, kindParts]) => [h("h3", null, kind), h("ul", null, kindParts.map(createItem))])));
}

// Draw each backend's pass rate and outcome counts, and the cards that link to filtered cases.
function drawOutcomes() {
  const latest = backends.map((backend) => backend.header.started).sort().at(-1);
  $("subtitle").append(
    `${formatCount(cases.length, "case")} from ${data.sources} · ${latest.slice(0, 16).replace("T", " ")} UTC`,
    ...Object.entries(data.links).flatMap(([name, href]) => [" · ", h("a", { href }, name)]));
  const countPasses = (backend) => backend.counts.pass ?? 0;
  const commonCases = cases.filter((item) => !item.cells.includes(null)), hasSameCases = commonCases.length === cases.length;
  if (!hasSameCases) $("alerts").append(h("p.note", null, "The backends ran different cases, so their rates cannot be compared. ",
    commonCases.length ? `Each also shows its rate on the ${formatCount(commonCases.length, "case")} that all of them ran.` : "No case was run by all of them."));
  for (const backend of backends.toSorted((a, b) => countPasses(b) - countPasses(a))) {
    if (backend.incomplete) $("alerts").append(h("p.alert", null, `${backend.name} is incomplete: ${backend.incomplete}`));
    if (backend.carried) $("alerts").append(h("p.hint", null, backend.carried));
    const presentOutcomes = data.outcomes.filter((outcome) => backend.counts[outcome]);
    const runCount = sum(Object.values(backend.counts)), total = Math.max(runCount, backend.header.cases), absentCount = cases.length - runCount;
    const commonPassCount = commonCases.filter((item) => getOutcome(item.cells[backends.indexOf(backend)]) === "pass").length;
    const computesNothing = presentOutcomes.length && !backend.counts.pass && backend.counts.unverified;
    $("backends").append(h("div.backend", null,
      h("h3", null, backend.name, h("small", null, `${backend.header.environment.version} · ${backend.header.device}`)),
      h("div.rate", null, computesNothing ? "–" : formatPercent(countPasses(backend), total),
        h("small", null, `${formatNumber(countPasses(backend))} of ${formatNumber(total)} pass`),
        !hasSameCases && !computesNothing && commonCases.length > 0 && h("small", null, `${formatPercent(commonPassCount, commonCases.length)} of the common ${formatNumber(commonCases.length)}`)),
      h("div", null,
        h("div.bar", { "aria-hidden": "true" }, presentOutcomes.map((outcome) => h(`i.${outcome}`, { style: `flex: ${backend.counts[outcome]}` })),
          absentCount > 0 && h("i.absent", { style: `flex: ${absentCount}` })),
        h("div.chips", null,
          presentOutcomes.map((outcome) => h(`a.chip.${outcome}`, { href: formatCasesHash({ backend: backend.name, outcome }) },
            createGlyph(outcome), `${formatNumber(backend.counts[outcome])} ${outcome}`)),
          absentCount > 0 && h("span.chip.absent", null, createGlyph("absent"), `${formatNumber(absentCount)} not run`),
          backend.surprises > 0 && h("a.chip.mismatch.unexpected", { href: formatCasesHash({ backend: backend.name, view: "unexpected" }) },
            `${formatNumber(backend.surprises)} unexpected`)))));
  }
  const createSummaryCard = (view, count, title, text) => h("a.card", { href: formatCasesHash({ view }) },
    h("strong", null, formatNumber(count)), ` ${title}`, h("small", null, text));
  $("summary-cards").append(
    createSummaryCard("unexpected", sum(backends.map((backend) => backend.surprises)), "unexpected", "Results that differ from the expectation files."),
    createSummaryCard("disagree", disagreements.size, disagreements.size === 1 ? "disagreement" : "disagreements", "One backend is right, and another answers wrongly."),
    createSummaryCard("suspect", Object.keys(data.suspects).length, "suspect", "Independent backends agree, but not with the expected value."));
}

// Create a bar chart of a backend's pass count in its last runs.
function createTrendCard({ name, trend, header }) {
  const passDelta = trend.length > 1 && trend.at(-1).passes - trend.at(-2).passes;
  const text = passDelta === false ? "no earlier run" : passDelta ? `${passDelta > 0 ? "+" : ""}${passDelta} since the run before` : "as in the run before";
  return h("div.card", null, h("h3", null, name, h("small", null, ` ${text}`)),
    h("div.columns", null, trend.slice(-8).map((run) => h("div", { title: `${run.version} ${run.started}` },
      formatNumber(run.passes), h("i", { style: `height: ${1 + 52 * run.passes / Math.max(1, header.cases)}px` })))));
}

// Create a card with a backend's version, device, platform and packages.
function createEnvironmentCard({ name, header, seconds }) {
  const { environment } = header;
  const createList = (pairs) => h("dl", null, Object.entries(pairs).flatMap(([key, value]) => value ? [h("dt", null, key), h("dd", null, value)] : []));
  return h("div.card", null, h("h3", null, name),
    createList({
      version: environment.version, device: header.device, ...environment.details,
      options: Object.keys(header.options).length > 0 && JSON.stringify(header.options),
      processor: environment.processor, platform: `${environment.system} ${environment.machine}, Python ${environment.python}`,
      started: header.started, took: `${formatNumber(seconds)} s`,
    }),
    h("details", null, h("summary", null, h("small", null, `${Object.keys(environment.packages).length} packages`)), createList(environment.packages)));
}

if (data.verdict) drawVerdict(data.verdict);
if (backends.length) drawOutcomes();
else for (const id of ["outcomes", "operators", "cases", "causes", "trend", "environments"]) $(id).hidden = true;
$("trends").append(...backends.map(createTrendCard));
$("environment-cards").append(...backends.map(createEnvironmentCard));
