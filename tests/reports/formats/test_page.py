"""Browser tests of index.html's counts, filters, history and layout, on synthetic records."""

import pytest
from sample_records import MARKUP, make_record, make_result
from support import select_node_cases

from onnx_matrix.cases.case import ModelNotes
from onnx_matrix.records.changes import Change
from onnx_matrix.records.layers import Layer, LayerComparison
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Ratio, Timing, UnverifiedReason
from onnx_matrix.release.verdict import GateFinding, Verdict
from onnx_matrix.reports.attachments import Attachments

pytestmark = pytest.mark.slow
FOCUSED_TEXT = "document.activeElement.textContent"
IS_FOCUS_IN_VIEW = """(({ top, bottom }) => top >= 0 && bottom <= innerHeight + 1)(
    document.activeElement.getBoundingClientRect())"""


@pytest.fixture(scope="module")
def matrix_page(write_page):
    """Three backends: a crash, a timeout, an incomplete run, and markup in a message."""
    shared = [
        make_result("node/test_abs"),
        make_result("node/test_odd", "mismatch", "1 value differs", "Conv", answer="same"),
        *(make_result(f"node/test_filler_{index:03}", op="Neg") for index in range(300)),
        *(
            make_result(f"node/test_refused_{x}", "unsupported", f"no {x}{x}")
            for x in "abcdefghijkl"
        ),
        make_result("node/test_draw", "unverified", "a draw", doubt=UnverifiedReason.RANDOM),
    ]
    first = [
        make_result("node/test_conv", op="Conv"),
        make_result("node/test_fixed", "error", "it needs the kernel of two"),
        make_result("node/test_zero"),
    ]
    second = [
        make_result("node/test_conv", "mismatch", MARKUP, "Conv", surprise=True, excess=7),
        make_result("node/test_fixed"),
        make_result("node/test_zero", "crash", "SIGSEGV " + "x" * 300),
    ]
    results = [
        make_result("node/test_abs"),
        make_result("node/test_conv", "timeout", "9 s", "Conv"),
    ]
    unfinished = Record(make_record("unfinished", results).header, results, "it was interrupted")
    return write_page(
        [make_record("one", shared + first), make_record("two", shared + second), unfinished]
    )


@pytest.fixture(scope="module")
def models_page(write_page):
    """Two timed backends on a model with a long name, and layers that have no error."""
    name, ratio = "vision/classification/resnet/model/resnet50-v2-7-int8", Ratio(1.04, 0.982, 1.11)
    timing = {"threads": 16, "calls": 9, "load": 1.25, "first_call": 0.123, "median": 0.0456}
    timing |= {"p95": 0.0567, "peak_memory": 345_000_000, "leak": 12_300}
    ratios = {"beside": "ort-cpu@1.28.0", "slowdown": ratio, "memory_growth": ratio}
    records = [
        make_record(backend, [make_result(name, notes=ModelNotes(size=9), timing=Timing(**fields))])
        for backend, fields in {"ort-cpu@1.28.0": timing, "ort-openvino": timing | ratios}.items()
    ]
    layers = [
        LayerComparison(
            case=case,
            backend="b",
            against="float64",
            started="",
            first=None,
            first_node=None,
            output_error=0,
            vanishes=False,
            not_compared=0,
            layers=[Layer(tensor, "", "Neg", error, 0, error) for tensor in "xy"],
        )
        for case, error in {"exact": 0, "double": 1e-16}.items()
    ]
    return write_page(records, Attachments(layers=layers))


def assert_listed_cases(tab, *expected_names):
    """Assert that `tab` lists exactly the node cases `expected_names`, in that order."""
    from playwright.sync_api import expect

    expect(tab.locator("#case-rows .name")).to_have_text(
        [f"node/test_{name}" for name in expected_names]
    )


def go_back(tab):
    """Go back by one history entry, and wait until the page has handled that."""
    tab.evaluate(
        """new Promise((resolve) => {
            addEventListener("popstate", () => setTimeout(resolve), { once: true }); history.back();
        })"""
    )


def test_markup_is_escaped_and_a_command_can_be_copied_by_keyboard(matrix_page, open_page):
    tab = open_page(matrix_page)
    assert "unfinished is incomplete" in tab.inner_text("#alerts")
    tab.get_by_label("Abs on one").focus()
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        tab.keyboard.press(key)
    assert_listed_cases(tab, "conv", "odd suspect")
    tab.locator("#case-rows summary").first.press("Enter")
    assert tab.locator(".detail-view h3").first.inner_text() == "two: mismatch (expected pass)"
    assert tab.locator(".detail-view pre").first.inner_text() == MARKUP
    tab.keyboard.press("Tab")
    assert tab.evaluate(FOCUSED_TEXT) == "Copy"
    tab.keyboard.press("Enter")
    assert tab.evaluate("String(getSelection())").endswith(
        "run two --suite node --include '^node/test_conv$'"
    )
    assert not tab.locator("img").count() and tab.title() == "ONNX backend matrix"
    tab.get_by_text("No graph was recorded").wait_for()


def test_focused_row_is_not_covered_by_the_sticky_header(matrix_page, open_page):
    tab = open_page(matrix_page)
    tab.locator("#case-rows summary").last.focus()
    for _ in range(25):
        tab.keyboard.press("Shift+Tab")
        assert tab.evaluate(
            "document.activeElement.getBoundingClientRect().top"
            " >= document.getElementById('case-head').getBoundingClientRect().bottom"
        )


def test_url_restores_the_filters_and_the_open_case(matrix_page, open_page):
    tab = open_page(matrix_page)
    tab.locator("#backend").select_option("two")
    tab.locator("#search").press_sequentially("crash")
    assert_listed_cases(tab, "zero")
    tab.locator("#case-rows summary").click()
    fragment = tab.evaluate("location.hash.slice(1)")
    go_back(tab)
    go_back(tab)
    assert [tab.input_value(selector) for selector in ("#search", "#backend")] == ["", "two"]
    tab = open_page(matrix_page, fragment)
    assert "SIGSEGV" in tab.inner_text(".detail-view") and tab.input_value("#search") == "crash"


@pytest.mark.parametrize("name", ["filler_100", "filler_290"])
def test_reload_and_back_keep_an_open_case_beyond_row_40(matrix_page, open_page, name):
    def assert_open_among_neighbours():
        row = tab.locator(".expandable[open]")
        assert row.get_attribute("data-case") == f"node/test_{name}"
        previous_id = row.evaluate("(row) => row.previousSibling.dataset.case")
        assert previous_id == f"node/test_filler_{int(name[-3:]) - 1:03}"
        assert name in tab.evaluate(FOCUSED_TEXT) and tab.evaluate(IS_FOCUS_IN_VIEW)

    tab = open_page(matrix_page)
    tab.click("#more")
    tab.click("#more")
    tab.click(f'[data-case="node/test_{name}"] summary')
    tab.reload()
    assert_open_among_neighbours()
    tab.evaluate("location.hash = 'outcome=crash&at=cases'")
    assert_listed_cases(tab, "zero")
    go_back(tab)
    assert_open_among_neighbours()
    if name == "filler_290":
        tab.click("#earlier")
        assert "filler_249" in tab.evaluate(FOCUSED_TEXT)


def test_focus_survives_show_all_and_back(matrix_page, open_page):
    tab = open_page(matrix_page, "causes=one&at=causes")
    tab.locator("#cause-table .more").press("Enter")
    assert tab.evaluate("document.activeElement.closest('tr').sectionRowIndex") == 12
    cause = tab.evaluate("document.activeElement.closest('tr').textContent")
    tab.keyboard.press("Enter")
    assert tab.evaluate(FOCUSED_TEXT) == "Cases"
    go_back(tab)
    assert tab.evaluate("document.activeElement.closest('tr').textContent") == cause
    assert tab.evaluate(IS_FOCUS_IN_VIEW)
    tab.get_by_label("Conv on two").press("Enter")
    go_back(tab)
    assert tab.evaluate("document.activeElement.ariaLabel").startswith("Conv on two")


def test_comparison_can_be_limited_to_one_direction_and_to_each_sides_outcome(
    matrix_page, open_page
):
    tab = open_page(matrix_page)
    tab.locator("#backend").select_option("one")
    tab.locator("#versus").select_option("two")
    assert_listed_cases(tab, "conv", "fixed", "zero")
    assert "pass on one only: 2 on one, 1 on two" in tab.inner_text("#count")
    tab.get_by_label("Passes only on").select_option("one")
    assert_listed_cases(tab, "conv", "zero")
    tab.get_by_label("Outcome on two").select_option("crash")
    assert_listed_cases(tab, "zero")
    assert_listed_cases(open_page(matrix_page, "backend=one&versus=two&outcome=crash"))
    assert_listed_cases(open_page(matrix_page, "backend=one&versus=two&outcome=error"), "fixed")
    both_fail = "backend=two&versus=unfinished&outcome=mismatch&versus_outcome=timeout"
    assert_listed_cases(open_page(matrix_page, both_fail), "conv")
    assert "316 cases that only one of them ran" in tab.inner_text("#count")
    tab.click("#clear")
    tab.locator("#view").select_option("disagree")
    assert_listed_cases(tab, "conv")
    tab.locator("#backend").select_option("unfinished")
    assert_listed_cases(tab)


def test_rates_have_totals_and_a_common_base(matrix_page, open_page):
    tab = open_page(matrix_page)
    assert "ran different cases" in tab.inner_text("#alerts")
    first, _, last = tab.locator(".backend").all_inner_texts()
    assert "303 of 318 pass" in first and "100.0% of the common 2" in first
    assert "1 of 2 pass" in last and "316 not run" in last


def test_search_for_a_backend_keeps_its_wrong_answers(matrix_page, open_page):
    tab = open_page(matrix_page, "search=conv+TWO")
    assert_listed_cases(tab, "conv", "odd suspect")
    assert "On two: 2 mismatch" in tab.inner_text("#count")
    assert_listed_cases(open_page(matrix_page, "search=timeout+two"))
    tab = open_page(matrix_page, "find=conv+two")
    assert tab.locator("#heat tbody th").all_inner_texts() == ["Conv"]


def test_causes_include_unverified_cases_and_add_removable_filters(matrix_page, open_page):
    tab = open_page(matrix_page, "causes=two&cause_outcome=unverified")
    assert "a draw" in tab.inner_text("#cause-table")
    tab.click("#cause-table a")
    assert_listed_cases(tab, "draw")
    for name in ("Cause", "Outcome", "Backend"):
        tab.get_by_label(f"Remove the filter {name}").click()
    assert tab.inner_text("#count") == "318 of 318 cases"


def test_support_table_gives_each_operators_status_and_links_to_its_cases(matrix_page, open_page):
    tab = open_page(matrix_page)
    tab.get_by_label("Support of").select_option("two")
    assert "Implement next" in tab.inner_text("#support")
    tab.get_by_label("Operator name").fill("conv")
    row = tab.locator("#support tbody tr")
    assert "faulty" in row.inner_text() and "0 of 2" in row.inner_text()
    row.get_by_role("link").click()
    assert_listed_cases(tab, "conv", "odd suspect")


def test_unknown_value_in_a_link_gets_a_message(matrix_page, open_page):
    tab = open_page(matrix_page)
    for fragment, expected in {
        "operator=Cnov": "no case that tests the operator “Cnov”",
        "backend=<b>three</b>": "no backend “<b>three</b>”. It has one, two, unfinished.",
        "backend=one&versus=three": "no backend “three”",
        "case=node/test_gone&at=cases": "no case “node/test_gone”",
        "case=node/test_abs&outcome=crash": "The filters hide the case node/test_abs",
        "suite=simple": "no suite “simple”",
        "causes=three&at=causes": "no backend “three”",
        "support=four&at=support": "no backend “four”",
        "finding=gone&at=findings": "no finding “gone”",
    }.items():
        tab.evaluate("(fragment) => { location.hash = fragment; }", fragment)
        tab.get_by_role("alert").filter(has_text=expected).wait_for()
        assert expected in tab.evaluate(FOCUSED_TEXT) and tab.evaluate(IS_FOCUS_IN_VIEW)
    assert tab.get_by_role("alert").count() == 1


def test_verdict_lists_blockers_first_and_counts_the_unlisted_cases(write_page, open_page):
    results = [make_result(f"node/test_{index}", "crash") for index in range(8)]
    changes = [Change(result.case, None, result) for result in results]
    verdict = Verdict(
        [GateFinding("a gap", changes[:5])], [GateFinding("regressions", changes[1:])]
    )
    attachments = Attachments(verdict=verdict.serialize_for_html("new"))
    tab = open_page(write_page([make_record("new", results)], attachments))
    assert tab.locator("#verdict h3").all_inner_texts() == ["Blocks", "Cannot tell"]
    tab.get_by_role("link", name="more").click()
    assert tab.inner_text("#verdict .members li:last-child") == "and 2 more"
    assert_listed_cases(tab, *range(1, 8))


def test_qualification_page_shows_the_verdict_first(project, open_page):
    project.write(
        "pyproject.toml",
        '[[tool.onnx-matrix.waivers]]\nbackend = "checker"\ncases = ["node/test_neg"]\n'
        'reason = "Neg is unused."\n',
    )
    pair = ["--baseline=ort-cpu", "--candidate=checker"]
    project("qualify", *pair, *select_node_cases("test_abs", "test_neg"), status=1)
    tab = open_page(project.directory / "reports/qualification/index.html")
    verdict = tab.locator("main section:visible").first
    assert verdict.locator("h2").inner_text() == "NOT QUALIFIED"
    assert tab.title() == "NOT QUALIFIED: ort-cpu -> checker"
    assert {"Blocks", "Waived", "Not compared"} <= set(verdict.locator("h3").all_inner_texts())
    assert "Baseline: ort-cpu" in verdict.inner_text() and "Neg is unused." in verdict.inner_text()
    verdict.get_by_role("link", name="node/test_abs").click()
    assert tab.locator("[open] .name").inner_text() == "node/test_abs"


def test_timing_table_names_its_baseline_and_fits_1150_pixels(models_page, open_page):
    tab = open_page(models_page, width=1150)
    table = tab.locator("#models table", has_text="time ratio")
    assert table.locator("thead").is_visible()
    assert table.locator('[data-heading="ratios to"]').all_inner_texts() == ["", "ort-cpu@1.28.0"]
    assert table.evaluate("(table) => table.offsetWidth <= table.parentElement.clientWidth")


def test_plot_of_zeros_is_a_sentence_and_tiny_errors_are_visible(models_page, open_page):
    tab = open_page(models_page)
    assert tab.locator("#layers .zeros").all_inner_texts() == ["The error is 0 in all 2 tensors."]
    assert tab.locator("#layers .local-error").evaluate("(path) => path.getBBox().height") > 0


def test_phone_names_each_model_and_tells_a_mismatch_from_a_crash(
    models_page, matrix_page, open_page
):
    tab = open_page(models_page, width=390)
    cards = tab.locator("#models table", has_text="converted").last.locator("tbody tr")
    assert ["resnet50" in text for text in cards.all_inner_texts()] == [True, True]
    tab = open_page(matrix_page, "backend=one&versus=two&passes=one", width=390)
    looks = tab.locator("#case-rows .chip:nth-child(3)").evaluate_all(
        """(chips) => chips.map((chip) => [chip.firstChild.textContent,
            getComputedStyle(chip).backgroundColor, chip.lastChild.offsetWidth > 20])"""
    )
    (mismatch_glyph, mismatch_colour, has_word), (crash_glyph, crash_colour, _) = looks
    assert mismatch_glyph != crash_glyph and mismatch_colour != crash_colour and has_word


def test_large_report_renders_only_the_first_40_cases(write_page, open_page):
    results = [make_result(f"node/test_{index}", "error", "no") for index in range(24_000)]
    tab = open_page(write_page([make_record("a", results)]))
    assert tab.locator("#case-rows details").count() == 40
    tab.locator("#search").fill("test_2399")
    assert tab.inner_text("#count") == "11 of 24,000 cases"


def test_command_runs_the_preceding_case_and_support_names_invalid_models(write_page, open_page):
    flaky = make_result("node/test_b", "flaky", "error after node/test_a", after="node/test_a")
    broken = make_result("net", "invalid", "not an ONNX model", "", needs_proof=True)
    tab = open_page(write_page([make_record("one", [flaky, broken])]), "case=node/test_b")
    assert tab.inner_text(".command code").endswith(" '^(node/test_a|node/test_b)$' -n 1")
    assert tab.inner_text('#support [data-heading="Invalid case or model"]') == "net"
