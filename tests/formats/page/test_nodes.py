"""Moving about a job of several nodes."""

import shutil

import pytest

from harness import RELEASE, MiB

from .support import (
    KILLED_AND_STRAY,
    LEAK,
    go_back,
    has_focus,
    in_a_browser,
    is_on_screen,
    page_of,
    sizes,
    texts,
    value,
    words,
)

pytestmark = in_a_browser


@pytest.mark.parametrize("width", [1280, 700, 360])
def test_show_at_leads_to_its_own_chart_and_back_to_the_finding(either, generated, width):
    with either(generated(KILLED_AND_STRAY), viewport={"width": width, "height": 800}) as page:
        assert value(page, "#node").startswith("node0000")
        page.click("#finding-1 a.moment")
        assert value(page, "#node").startswith("node0001")
        assert words(page, ".chart:has(:focus) h3") == "GPU 7"
        assert is_on_screen(page, ".plot:focus")
        assert is_on_screen(page, ".tip:not([hidden])")
        assert "rank 14 opened a stray context" in words(page, ".tip")

        go_back(page)
        assert has_focus(page, "#finding-1")
        assert is_on_screen(page, "#finding-1 h3")
        assert value(page, "#node").startswith("node0000")


def test_a_reload_keeps_the_node_and_the_theme(either, generated):
    def view():
        return value(page, "#node"), page.evaluate("() => document.documentElement.dataset.theme")

    with either(generated(KILLED_AND_STRAY)) as page:
        assert view() == ("node0000 (error)", "light")
        page.click("#finding-1 a.moment")
        page.click("#theme")
        page.reload()
        assert view() == ("node0001 (warning)", "dark")
        go_back(page)
        page.reload()
        assert view() == ("node0000 (error)", "dark")
        page.click(".nodes button:last-child")
        page.click("nav a:last-child")
        page.reload()
        assert view() == ("node0001 (warning)", "dark")


@pytest.mark.parametrize(
    "fragment", ["node=99&theme=<b>&show=moment-9", "node=-1&show=", "%", "grid"]
)
def test_an_address_that_names_nothing_shows_the_first_node(chromium, generated, fragment):
    file = generated(KILLED_AND_STRAY)
    with chromium(file) as page:
        page.goto(f"{file.as_uri()}#{fragment}")
        page.reload()
        assert "rank 2" in words(page, "#grid")


def test_call_sites_follow_the_node_and_the_flame_graph_the_finding(either, generated):
    with either(generated("--ranks 16 --seconds 120 --leak 13")) as page:
        assert value(page, "#flame select").startswith("GPU 5,")
        assert any(box.startswith("train_step (train.py:131)") for box in texts(page, ".flame *"))
        leak, usual = texts(page, "#sites tbody tr")[:2]
        assert leak.startswith("train.py:131 in train_step")
        assert sizes(leak)[0] == pytest.approx(120 * 2 * 16 * MiB, rel=0.06)
        assert (leak.split()[-1], usual.split()[-1]) == ("1", "8")

        page.click(".nodes button:first-child")
        assert value(page, "#sites select") == "node0000"
        assert "train.py:131" not in words(page, "#sites table")
        page.press("#sites select", "End")
        assert "train.py:131" in words(page, "#sites table")


def test_a_killed_rank_leads_to_its_node(chromium, generated):
    with chromium(generated(KILLED_AND_STRAY)) as page:
        page.select_option("#node", index=1)
        assert words(page, "#finding-0 a.node") == "node0000"
        page.click("#finding-0 a.node")
        assert texts(page, ".matrix th:has(.error)") == ["rank 2 killed by SIGKILL"]
        assert is_on_screen(page, ".matrix th:has(.error)")


def test_a_missing_rank_has_its_node(either, generated):
    with either(generated("--ranks 32 --seconds 1 --missing 23")) as page:
        assert value(page, "#node") == "node0002 (warning)"
        assert "node0002 (inferred" in words(page, ".finding")
        assert texts(page, ".matrix tbody th")[-2:] == ["rank 22 exited", "rank 23 left no trace"]
        page.click(".nodes button:first-child")
        page.fill("#rank", "23")
        assert words(page, "#found").endswith("its node is node0002")
        assert words(page, ".matrix [aria-current] th") == "rank 23 left no trace"


def test_the_node_of_a_missing_rank_is_marked_after_a_failure_too(chromium, generated):
    with chromium(generated("--ranks 32 --seconds 60 --killed 2 --missing 23")) as page:
        assert "missing-ranks" in words(page, ".finding.note")
        assert page.get_attribute(".nodes .lacks", "title") == "node0002 (note)"
        assert words(page, "#lacking") == "Dashed: node0002 has no trace of rank 23."


def test_a_zoom_stays_with_its_node(chromium, generated):
    with chromium(generated(KILLED_AND_STRAY)) as page:
        page.select_option("#node", index=1)
        whole = words(page, "#range")
        page.click("#finding-0 a.moment")
        page.press(".plot:focus", "+")
        page.select_option("#node", index=1)
        assert words(page, "#range") == whole


def test_a_rank_of_a_node_that_left_no_trace_is_given_no_other_node(chromium, node):
    job = ["--ranks", 24, "--seconds", 1]
    node.run(RELEASE / "generate-traces", node.trace_dir, *job, record=False)
    shutil.rmtree(node.trace_dir / "node0001")
    with chromium(page_of(node)) as page:
        page.fill("#rank", "8")
        assert words(page, "#found") == "rank 8 left no trace, and the traces do not show its node"
        assert texts(page, "a.node") == []
        assert words(page, "#lacking").endswith("is known to have ranks 8-15.")
        assert texts(page, ".nodes .lacks") == ["?"]


def test_any_rank_can_be_looked_up(either, generated):
    with either(generated(LEAK)) as page:
        page.fill("#rank", "203")
        assert words(page, "#found") == "rank 203: node0025, GPU 3, exited"
        assert value(page, "#node") == "node0025"
        assert words(page, ".matrix [aria-current] th").startswith("rank 203")
        assert value(page, "#flame select").startswith("GPU 3,")
        assert "rank 203 tensors" in texts(page, ".chart .legend")[0]
        assert is_on_screen(page, ".chart[aria-current]") and is_on_screen(page, "#rank")
        page.fill("#rank", "205")
        assert texts(page, ".chart h3")[0] == "GPU 5"
        page.fill("#rank", "256")
        assert words(page, "#found") == "the traces have no rank 256"
