// The support table of one backend, and what it should implement next.

const STATUS_OUTCOMES = { supported: "pass", partial: "error", faulty: "mismatch", unverified: "unverified", unsupported: "unsupported" };
const MAX_SUPPORT_ROWS = 15, MAX_GAPS = 8;

// Draw the rows and the gaps of the backend `support`, or of the first one with a row, that match the operator and status filters.
function drawSupport({ support: name, support_find: find = "", status }) {
  const column = name ? backendNames.indexOf(name) : defaultSupport, backend = backendNames[column];
  const statuses = Object.keys(STATUS_OUTCOMES);
  showLinkErrors("support", [name && column < 0 && describeUnknownValue("backend", name, backendNames),
    status && !statuses.includes(status) && describeUnknownValue("status", status, statuses)].filter(Boolean));
  $("support-tables").replaceChildren();
  if (column < 0) return;
  const { summary, has_models: hasModels, rows, gaps, invalid } = data.support[column], key = `${backend} ${find} ${status}`;
  const isFound = (operator) => operator.toLowerCase().includes(find.trim().toLowerCase());
  const supportRows = rows.filter((row) => isFound(texts[row[0]]) && (!status || texts[row[3]] === status))
    .map(([operator, opsets, types, rowStatus, passCount, caseCount, ulps, limitations]) => [
      operatorNames.has(texts[operator]) ? h("a", { href: formatCasesHash({ backend, operator: texts[operator] }) }, texts[operator]) : texts[operator], texts[opsets], texts[types],
      createChip(STATUS_OUTCOMES[texts[rowStatus]], texts[rowStatus]), `${passCount} of ${caseCount}`, ulps === null ? "" : formatNumber(ulps), texts[limitations]]);
  const gapRows = gaps.filter(([operator]) => isFound(operator)).map(([, example, gap, kind, models, unlocked, message]) => [
    h("a", { href: formatCasesHash({ backend, case: cases[example].id }) }, texts[gap]), texts[kind], hasModels ? texts[models] : "", texts[unlocked], texts[message]]);
  $("support-tables").append(h("div", null, h("h3", null, backend), h("p.hint", null, summary),
    supportRows.length ? createTable(["Operator", "Opsets", "Types", "Status", "Passed", "ULPs", "Limitations"], supportRows, MAX_SUPPORT_ROWS, `rows ${key}`)
      : rows.length > 0 && h("p.hint", { role: "status" }, "No row matches."),
    gapRows.length > 0 && [h("h3", null, "Implement next"),
      h("p.hint", null, "“N of M”: it alone would unlock N, of the M that need it. “?”: no message names it, and no case isolates it. Each links to an example."),
      createTable(["Missing", "Kind", "Models", "Cases", "Message"], gapRows, MAX_GAPS, `gaps ${key}`)],
    invalid.length > 0 && [h("h3", null, "Left out"),
      createTable(["Invalid case or model", "Message"], invalid.map((item) => [createCaseLink(item.case, backend), item.message]), MAX_GAPS, `invalid ${backend}`)]));
}

const defaultSupport = data.support.findIndex((item) => item.rows.length || item.gaps.length || item.invalid.length);
$("support").hidden = defaultSupport < 0;
$("support-backend").append(...backendNames.map((name) => new Option(name, name)));
$("support-backend").dataset.default = backendNames[defaultSupport];
addOptions("support-status", Object.keys(STATUS_OUTCOMES));
watchState(["support", "support_find", "status"], drawSupport);
