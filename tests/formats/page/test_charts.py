"""Memory over time."""

import json
import re

import pytest

from harness import GiB, MiB

from .support import (
    KILLED_AND_STRAY,
    LEAK,
    as_shown,
    boxes,
    in_a_browser,
    is_on_screen,
    pixel,
    scales,
    size_after,
    sizes,
    texts,
    words,
)

pytestmark = in_a_browser


def test_a_leak_within_the_cache_is_drawn_as_a_climb(either, generated):
    with either(generated(LEAK)) as page:
        page.click("a.moment")
        chart = page.evaluate("() => document.activeElement.parentElement.id")
        early = words(page, ".tip")
        began, ended = page.evaluate("() => range")
        page.press(f"#{chart} .plot", "p")
        late = words(page, ".tip")
        levels = [size_after("rank 40 tensors", tip) for tip in (early, late)]
        assert levels[1] - levels[0] == pytest.approx(300 * 2 * 16 * MiB, rel=0.05)
        # The generator's ranks start with 40 GiB of segments, and 24 blocks of NCCL's.
        assert size_after("rank 40 unused cache", early) + levels[0] == pytest.approx(
            40 * GiB, 0.01
        )
        assert size_after("rank 40 libraries and other", late) == 24 * 16 * MiB

        # One height is pale cache at first, and tensors in the end.
        height = levels[0] + 4 * GiB
        moments = [began + share * (ended - began) for share in (0.1, 0.8)]
        cache, tensors = (pixel(page, chart, moment, height) for moment in moments)
        assert (cache[3], tensors[3]) == (255, 255)
        assert cache[0] > tensors[0] + 60


@pytest.mark.torch
def test_like_gpus_share_a_scale_and_the_two_peaks_are_told_apart(either, example):
    file, made = example("data-parallel-gathers-outputs")
    [process] = made.books.processes
    with either(file) as page:
        assert len(scales(page)) == 4
        assert len({round(height, 3) for height in scales(page).values()}) == 1
        finding, heading = words(page, ".finding h3"), words(page, "#gpu-0 .peaks")
        page.click("a.moment")
        assert size_after(" tensors", words(page, ".tip")) == sizes(finding)[0]
        page.press("#gpu-1 .plot", "p")
        assert size_after(" tensors", words(page, "#gpu-1 .tip")) == sizes(finding)[1]
    assert re.match(r"GPU 0 peaks at \S+ GiB of tensors", finding)
    assert size_after("peak in tensors", heading) == sizes(finding)[0]
    assert size_after("with cache and libraries", heading) == as_shown(process.gpus[0].peak_bytes)


@pytest.mark.torch
def test_an_outsider_stands_in_the_chart_at_the_refusal(either, example):
    file, made = example("worker-left-running")
    refusal = made.books.refusals[-1]
    [outsider] = (held for pid, held in refusal.holders.items() if pid != refusal.pid)
    size = outsider.live_bytes + outsider.context_bytes
    with either(file) as page:
        page.click("a.moment")
        tip = words(page, ".tip")
        assert size_after(f"process {outsider.pid} (outside the job)", tip) == as_shown(size)
        assert size_after("together", tip) == as_shown(refusal.used_bytes)
        began, ended = page.evaluate("() => range")
        beside = float(tip.split()[0]) + (ended - began) / 50
        assert pixel(page, "gpu-0", beside, 0.9 * size)[3] > 80
        assert pixel(page, "gpu-0", beside, size + 2.5 * GiB)[3] in (0, 255), "bare, or a grid line"
        assert size_after("outside the job", words(page, "#ledger .legend")) == as_shown(size)
        assert "most of all" not in words(page, "#flame")


@pytest.mark.torch
def test_small_strays_on_a_large_gpu_can_be_seen(either, example):
    file, made = example("load-without-map-location")
    strays = sorted((a for a in made.books.accounts if a.gpu == 0), key=lambda a: a.peak_bytes)[
        -4:-1
    ]
    least = min(stray.peak_bytes for stray in strays) / GiB
    cost = min(stray.peak_bytes + stray.context_peak_bytes for stray in strays) / GiB
    with either(file) as page:
        assert scales(page)["gpu-0"] * cost > 20
        assert "capacity 16.0 GiB" in words(page, "#gpu-0 .peaks")
        place = texts(page, "#gpu-0 .legend button").index("rank 1 (stray)") + 1
        for height in (lambda pixels: pixels > 100, lambda pixels: 1 < pixels < 5):
            page.click(f"#gpu-0 .legend button:nth-child({place})")
            assert height(scales(page)["gpu-0"] * least)
        page.click("#memory input")
        assert 100 < scales(page)["gpu-0"] * 16 < 200

        assert "peer-copy" not in words(page, "main")
        assert "for a copy: the framework opened a context" in words(page, "#grid .legend")


def test_the_pointer_hovers_and_zooms_every_chart(chromium, starved):
    with chromium(starved) as page:
        page.get_by_role("button", name="Whole run").click()
        whole = words(page, "#range")
        plot = page.locator("#gpu-0 .u-over")
        plot.hover()
        assert "together" in words(page, "#gpu-0 .tip")
        plot.drag_to(plot, source_position={"x": 100, "y": 50}, target_position={"x": 400, "y": 50})
        assert words(page, "#range") != whole
        ranges = page.evaluate("charts.map(({plot}) => [plot.scales.x.min, plot.scales.x.max])")
        assert ranges[0][0] > 0
        assert ranges == [ranges[0]] * 3
        plot.dblclick()
        assert words(page, "#range") == whole


def test_a_finger_zooms_by_dragging_and_points_by_tapping(chromium, generated):
    with chromium(generated(LEAK), has_touch=True, viewport={"width": 400, "height": 800}) as page:
        page.locator(".u-over").first.scroll_into_view_if_needed()
        box, (began, ended) = boxes(page, ".u-over")[0], page.evaluate("range")
        session = page.context.new_cdp_session(page)

        def touch(*shares):
            for at, share in enumerate(shares):
                point = {"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}
                kind = "touchMove" if at else "touchStart"
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        touch(0.5, 0.6, 0.7, 0.75)
        wanted = [began + share * (ended - began) for share in (0.5, 0.75)]
        assert page.evaluate("range") == pytest.approx(wanted, rel=0.02)
        touch(0.5)
        assert "rank 40 tensors" in words(page, ".tip")
        assert page.evaluate("range") == pytest.approx(wanted, rel=0.02)


def test_a_killed_rank_is_shown_with_the_tensors_of_its_last_line(chromium, generated):
    file = generated(KILLED_AND_STRAY)
    [trace] = file.parent.rglob("rank2-*.jsonl")
    samples = [line for line in trace.read_text().splitlines() if '"ev":"sample"' in line]
    last = json.loads(samples[-1])["gpus"][0]["tensors"]
    assert last["high"] > last["allocated"] + GiB, "the test does not cover this"
    with chromium(file) as page:
        page.click("#finding-0 a.moment")
        assert "rank 2 was killed" in words(page, ".tip")
        assert size_after("rank 2 tensors", words(page, ".tip")) == as_shown(last["allocated"])


def test_plus_closes_in_on_the_finding_or_on_what_was_chosen(chromium, generated):
    def assert_closes_in_on(moment):
        for _ in range(6):
            page.get_by_role("button", name="Zoom in").click()
        began, ended = page.evaluate("range")
        assert began - 0.01 <= moment <= ended + 0.01 < began + 2

    with chromium(generated(KILLED_AND_STRAY)) as page:
        killed, stray = (float(link.split()[2]) for link in texts(page, "a.moment"))
        assert_closes_in_on(killed)
        page.click("#finding-1 a.moment")
        page.get_by_role("button", name="Whole run").click()
        assert_closes_in_on(stray)


@pytest.mark.parametrize("width", [1280, 390])
def test_the_figures_of_a_chosen_moment_cover_none_of_the_chart(chromium, generated, width):
    with chromium(generated(LEAK), viewport={"width": width, "height": 800}) as page:
        page.click("a.moment")
        [tip], [plot] = boxes(page, ".tip:not([hidden])"), boxes(page, ".plot:focus .u-over")
        assert tip["top"] >= plot["bottom"]
        assert is_on_screen(page, ".tip:not([hidden])")
