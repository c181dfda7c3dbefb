"""Browser tests that index.html alone explains the failures of real runs."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from sample_failures import make_tensor_map
from sample_models import make_model
from sample_records import MARKUP, make_record, make_result

from onnx_matrix.reports.formats.page import evidence
from onnx_matrix.reports.graph_summary import Focus, summarize_graph

pytestmark = pytest.mark.slow
FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("main *")]
    .filter((item) => !item.parentElement.closest(".scroller, svg") && item.checkVisibility()
    && item.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
    .map((item) => item.outerHTML.slice(0, 80))"""
# For each panel, its rows as text, with "#" for a cell that is drawn as wrong.
READ_HEAT_MAP_SCRIPT = """(panels) => panels.map((svg) => {
    const { width, height } = svg.viewBox.baseVal;
    const paths = [...svg.querySelectorAll("[class^=wrong], .infinite")];
    const isWrong = (x, y) => paths.some((path) => path.isPointInFill(new DOMPoint(x, y)));
    return Array.from({ length: height }, (_, y) =>
        Array.from({ length: width }, (_, x) => isWrong(x + .5, y + .5) ? "#" : ".").join(""));
})"""
FIND_COLLISIONS_SCRIPT = """(groups) => groups.filter((group) => {
    const box = group.firstChild.getBoundingClientRect();
    const overlaps = ({ left, right, top, bottom }) =>
        left < box.right && right > box.left && top < box.bottom && bottom > box.top;
    return group.getBoundingClientRect().right > box.right + 1
        || groups.some((other) => other !== group && overlaps(other.getBoundingClientRect()));
}).map((group) => group.textContent)"""


@pytest.fixture(scope="session")
def axe_source(tmp_path_factory):
    """The source of the accessibility checker axe-core."""
    if not shutil.which("npm"):
        pytest.skip("needs npm on the PATH")
    directory = tmp_path_factory.mktemp("axe")
    install_command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory]
    subprocess.run([*install_command, "axe-core@4.10.3"], check=True)
    return (directory / "node_modules/axe-core/axe.min.js").read_text(encoding="utf-8")


def read_heat_map(tab):
    return tab.locator(".heat-panel svg").evaluate_all(READ_HEAT_MAP_SCRIPT)


def list_node_texts(tab):
    return tab.locator(".detail-view .node").all_text_contents()


def test_wrong_border_is_drawn_with_its_graph_and_values(real_page, open_page):
    tab = open_page(real_page, "case=border")
    assert "Only the border of axes 2 and 3 is wrong" in tab.inner_text(".patterns")
    assert read_heat_map(tab) == [["#" * 24, *["#" + "." * 22 + "#"] * 18, "#" * 24]] * 8
    convolution, pool = list_node_texts(tab)
    assert "w: float32[8,3,3,3]" in convolution and "c: float32[1,8,20,24]" in convolution
    assert "pads = [1, 1, 1, 1]" in pool and "(wrong)" in pool
    assert tab.locator(".detail-view .edge").count() == 2
    # The padding is counted: a window at an edge has 6 of 9 values, and one in a corner 4.
    cell = tab.locator(".values .differs").first
    actual, expected = (float(x.split()[-1]) for x in cell.locator("> *").all_text_contents())
    assert round(9 * actual / expected) in (4, 6)
    tab.locator(".heat-panel svg").nth(3).hover(position={"x": 2, "y": 2})
    assert tab.inner_text(".readout").startswith("[0, 3, 0, 0]: up to")


def test_wrong_channel_and_wrong_tail_are_drawn(real_page, open_page):
    tab = open_page(real_page, "case=channel")
    assert ["#" in "".join(rows) for rows in read_heat_map(tab)] == [x == 5 for x in range(8)]
    assert "about 2 times the expected" in tab.inner_text(".patterns")
    tab = open_page(real_page, "case=tail")
    assert read_heat_map(tab) == [["." * 32 + "###"] * 4]
    assert "only the last 3 indices" in tab.inner_text(".patterns")
    assert "Every wrong value is 0" in tab.inner_text(".patterns")
    assert "--show-values" in tab.inner_text(".error-map") and not tab.locator(".values").count()


@pytest.mark.parametrize("case", ["border", "channel"])
def test_legend_ends_at_the_ratio_in_the_message(real_page, open_page, case):
    tab = open_page(real_page, f"case={case}")
    in_message = re.search(r"off by (\S+) times", tab.locator(".notes").first.inner_text())[1]
    in_legend = tab.locator(".heat-map .legend li").last.inner_text()
    assert float(in_legend.split()[-1][:-1]) == float(in_message)


def test_nhwc_image_has_a_panel_for_each_channel_and_its_ratio_is_exact(write_page, open_page):
    expected = np.ones((1, 12, 16, 8), np.float32)
    actual = np.where(np.arange(12).reshape(12, 1, 1) == 2, np.float32(1.5), expected)
    result = make_result("a", "mismatch", "wrong", error_maps=(make_tensor_map(actual, expected),))
    tab = open_page(write_page([make_record("one", [result])]), "case=a")
    assert read_heat_map(tab) == [["#" * 16 if row == 2 else "." * 16 for row in range(12)]] * 8
    assert "channel" not in tab.inner_text(".error-map")
    assert tab.locator(".legend li").last.inner_text().startswith("up to 500")


def test_wrong_shape_is_marked_and_explained(real_page, open_page):
    tab = open_page(real_page, "case=layout")
    assert tab.locator(".types mark").all_inner_texts() == ["20", "24", "8", "8", "20", "24"]
    assert "transposed with perm = [0, 2, 3, 1]" in tab.inner_text(".patterns")


def test_error_marks_the_node_that_it_names_and_a_crash_has_its_graph(real_page, open_page):
    tab = open_page(real_page, "case=error")
    (marked,) = tab.locator(".detail-view .marked").all_text_contents()
    assert marked.startswith("Resize") and 'mode = "cubic"' in marked and "[1, 3, 16, 16]" in marked
    tab = open_page(real_page, "case=crash")
    assert "SIGSEGV" in tab.inner_text(".notes") and "HardSwish" in list_node_texts(tab)[1]


def test_large_model_shows_only_its_failing_segment(real_page, open_page):
    tab = open_page(real_page, "case=segment")
    assert "segment, which ends in q6 5 of 62 nodes" in tab.inner_text(".graph figcaption")
    assert tab.locator(".detail-view .op").all_text_contents()[2:] == [
        "MatMul",
        "Tanh",
        "QuantizeLinear",
    ]
    assert "segment’s output q6" in tab.locator(".error-map h4").first.inner_text()  # noqa: RUF001
    assert "n=257" in tab.inner_text('.detail-view [data-heading="sizes that ran"]')


def test_decoder_shows_its_step_and_its_divergence_along_the_tokens(real_page, open_page):
    tab = open_page(real_page, "case=decoder")
    assert "step 1 at position 17" in tab.inner_text(".error-map h4")
    line = tab.locator(".detail-view .series-0 .line").get_attribute("d")
    points = [point.split(",") for point in line[1:].split("L")]
    assert [int(x) for x, y in points if float(y) < 0.25] == list(range(17, 23))
    assert tab.locator("#models .divergence").count() == 1
    assert tab.locator(".detail-view .drawing g").evaluate_all(FIND_COLLISIONS_SCRIPT) == []


def test_each_sides_error_and_the_coverage_are_displayed(real_page, open_page):
    tab = open_page(real_page, "case=tail")
    errors = tab.locator('.detail-view [data-heading="worst relative L2 error"]').all_inner_texts()
    assert float(errors[0]) > 0.1 and 0 < float(errors[1]) < 1e-6
    assert "at worst over all data sets and outputs" in tab.locator(".notes").first.inner_text()
    assert "the worst over all data sets" in tab.inner_text(".detail-view .tables")
    assert (
        tab.locator('.detail-view [data-heading="from"]').first.inner_text() == "the exact answer"
    )
    assert tab.locator("#coverage h3").first.inner_text() == "ort-cpu from 1 traced model"
    tab.locator("#coverage summary", has_text="optimisers").first.click()
    tab.locator("#coverage .names").get_by_text("AttentionFusion", exact=True).wait_for()


def test_finding_has_its_graph_and_a_script_to_copy(real_page, open_page):
    tab = open_page(real_page)
    assert not tab.locator('a:not([href^="#"])').count()
    tab.locator("#findings summary").first.click()
    tab.reload()
    tab.get_by_role("button", name="Copy repro.py").click()
    script = tab.evaluate("String(getSelection())")
    assert "Tanh" in script and compile(script, "repro.py", "exec")
    assert "Tanh" in list_node_texts(tab)[0] and tab.locator("#findings .differs").count()
    assert "The optimiser that causes it is Culprit" in tab.inner_text("#findings")


def test_layers_draw_the_graph_at_the_first_wrong_tensor(real_page, open_page):
    tab = open_page(real_page)
    assert "With 1 node as in the original (b)" in tab.inner_text("#layers")
    assert tab.locator("#layers .plot").count() == 3
    tab.get_by_text("The graph at that tensor").click()
    assert "AveragePool" in tab.locator("#layers .marked").text_content()


@pytest.mark.parametrize(("width", "case"), [(1150, "decoder"), (390, "border")])
def test_page_does_not_overflow_and_is_accessible(real_page, open_page, axe_source, width, case):
    tab = open_page(real_page, f"case={case}", width)
    tab.locator("#findings summary").first.click()
    tab.locator("#findings .file").first.wait_for()
    assert tab.evaluate(FIND_OVERFLOW_SCRIPT) == []
    tab.evaluate(f"() => {{ {axe_source} }}")
    violations = tab.evaluate("async () => (await axe.run()).violations")
    assert [(item["id"], item["nodes"][0]["html"]) for item in violations] == []


def test_markup_in_names_and_values_stays_text_and_bodies_are_drawn(write_page, open_page):
    model = make_model("""(bool c, float x) => (float y) { y = If(c) <
        then_branch = a () => (float p) { p = Neg(x) },
        else_branch = b () => (float q) { q = Abs(x) }> }""")
    model.graph.node[0].name = MARKUP
    maps = (
        make_tensor_map(np.array([MARKUP, "b"], object), np.array(["a", "b"], object)),
        make_tensor_map(np.array(1, np.int32), np.array(2, np.int64)),
        make_tensor_map(np.zeros((0, 2)), np.zeros((1, 2))),
    )
    graph = summarize_graph(model, {}, Focus(), True)
    result = make_result("a", "mismatch", graph=graph, error_maps=maps)
    tab = open_page(write_page([make_record("one", [result])]), "case=a")
    assert tab.locator(".detail-view .op").all_text_contents() == ["If", "Neg", "Abs"]
    assert (
        MARKUP in list_node_texts(tab)[0] and MARKUP in tab.locator(".differs").first.inner_text()
    )
    assert tab.locator(".types mark").all_inner_texts() == ["int32", "int64", "0", "1"]
    assert not tab.locator("img").count() and tab.title() == "ONNX backend matrix"


def test_full_page_keeps_unexpected_failures_and_says_what_it_omits(
    write_page, open_page, monkeypatch
):
    results = [
        make_result(op, "error", graph=summarize_graph(model, {}, Focus(), True), surprise=is_new)
        for op, is_new in {"Abs": False, "Neg": True}.items()
        for model in [make_model(f"(float x) => (float y) {{ y = {op}(x) }}")]
    ]
    monkeypatch.setattr(evidence, "MAX_EVIDENCE_BYTES", 300)
    path = write_page([make_record("one", results)])
    assert "Neg" in list_node_texts(open_page(path, "case=Neg"))[0]
    assert "left out, to keep this page small" in open_page(path, "case=Abs").inner_text(
        ".detail-view"
    )
