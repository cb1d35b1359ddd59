"""The page by keyboard, on a phone, and in both themes."""

import re

import pytest

from harness import line_of
from harness.jobs import STRAY, small_gpus, starve_rank_0

from .support import KILLED_AND_STRAY, boxes, has_focus, in_a_browser, page_of, texts, words

pytestmark = in_a_browser


def test_the_keyboard_reaches_everything(chromium, starved):
    with chromium(starved) as page:

        def tab_to(selector):
            for _ in range(80):
                page.keyboard.press("Tab")
                if has_focus(page, selector):
                    return
            pytest.fail(f"Tab never reaches {selector}")

        def press(key, selector):
            page.keyboard.press(key)
            return words(page, selector)

        tab_to("a.moment")
        at_refusal = press("Enter", "#gpu-0 .tip")
        assert "was refused" in at_refusal
        assert "was refused" not in press("ArrowLeft", "#gpu-0 .tip")
        assert "was refused" in press("ArrowRight", "#gpu-0 .tip")
        assert press("0", "#range") != press("+", "#range")
        tab_to("#gpu-2 .plot")
        assert "rank 2 96 MiB" in press("p", "#gpu-2 .tip")

        tab_to("#grid .scroll")
        tab_to(".flame button")
        press("ArrowDown", ".readout")
        chosen = press("ArrowRight", ".readout")
        assert re.match(r"rank \d: 178 MiB", chosen)
        assert "rank 0" not in press("Enter", ".flame")
        assert "rank 0" in press("Escape", ".flame")
        tab_to("#sites .scroll")


def test_a_capital_p_finds_the_peak(either, starved):
    with either(starved) as page:
        page.press("#gpu-2 .plot", "P")
        assert "rank 2 96 MiB" in words(page, "#gpu-2 .tip")


def test_every_table_takes_the_focus_and_a_wide_one_scrolls(either, generated):
    with either(generated(KILLED_AND_STRAY), viewport={"width": 700, "height": 800}) as page:
        assert len(texts(page, "table")) == len(texts(page, '.scroll[tabindex="0"] > table')) > 1
        page.press("#grid .scroll", "ArrowRight")
        assert page.evaluate("""async () => {
            const box = document.querySelector("#grid .scroll");
            for (let frame = 0; frame < 300 && !box.scrollLeft; frame++) {
                await new Promise(requestAnimationFrame);
            }
            return box.scrollLeft > 0;
        }""")


def test_on_a_phone_the_grid_keeps_its_names_as_it_scrolls(either, generated):
    with either(generated(KILLED_AND_STRAY), viewport={"width": 390, "height": 800}) as page:
        page.evaluate("() => document.querySelector('#grid .scroll').scrollTo(9999, 0)")
        [frame], last = boxes(page, "#grid .scroll"), boxes(page, ".matrix td")[-1]
        assert last["right"] <= frame["right"]
        for name in boxes(page, ".matrix tbody th"):
            assert frame["left"] <= name["left"] < name["right"] <= last["left"]


# The words of these tables that are out of sight, or broken over lines.
SPOILT = """(tables) => [...document.querySelectorAll(`:is(${tables}) td`)].flatMap((cell) => {
    const limit = cell.closest(".scroll").getBoundingClientRect();
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    const found = [];
    for (let text; (text = walker.nextNode()); ) {
        for (const word of text.data.matchAll(cell.matches(".figure") ? /.+/g : /[^ -]+/g)) {
            const piece = new Range();
            piece.setStart(text, word.index);
            piece.setEnd(text, word.index + word[0].length);
            const lines = [...piece.getClientRects()].filter((box) => box.width > 0);
            if (lines.length !== 1 || lines[0].right > limit.right + 1) found.push(word[0]);
        }
    }
    return found;
})"""


def test_on_a_phone_each_size_is_in_sight_with_its_line(either, node):
    script, before = node.write("train.py", STRAY), node.dir / "before"
    small_gpus(node).ranks(script, "fixed", nproc=3, env={"GPUWATCH_DIR": before, "WEIGHTS_MB": 16})
    starve_rank_0(node, script)
    weights = f"train.py:{line_of(script, 'weights')} in train"
    with either(page_of(node, "--baseline", before)) as page:
        for width in (320, 400, 480, 700, 800):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(SPOILT, "#ledger, #baseline, #sites") == [], width
            assert f"rank 0 allocations 64 MiB {weights}" in texts(page, "#ledger tr")
            assert f"{weights} 48 MiB 192 MiB +144 MiB" in texts(page, "#baseline tr")


def contrast(*colours):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [p / 12.92 if p < 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_both_themes_are_legible_and_a_phone_needs_no_sideways_scroll(chromium, starved):
    phone = {"width": 380, "height": 700}
    with chromium(starved, color_scheme="dark", viewport=phone) as page:

        def style(selector, name):
            return page.eval_on_selector(selector, f"(e) => getComputedStyle(e).{name}")

        for dark in (True, False):
            card = style(".card", "backgroundColor")
            assert (contrast(card, "rgb(0, 0, 0)") < 2) == dark
            for text in ("h3", ".soft", ".badge.error", ".badge.warning", "a.moment"):
                assert contrast(style(text, "color"), card) > 4.5
            assert page.evaluate("document.documentElement.scrollWidth") <= phone["width"]
            page.click("#theme")
