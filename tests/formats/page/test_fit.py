"""The page of `gpuwatch fit`."""

from harness import GPUWATCH, GiB

from .support import boxes, in_a_browser, sizes, texts, words

pytestmark = in_a_browser


def fit(node, *arguments, status, card="--memory=4GiB"):
    options = [card, "--format", "html", "-o", "fit.html"]
    node.run(GPUWATCH, "fit", *options, *arguments, status=status, record=False)
    return node.dir / "fit.html"


def test_a_search_shows_each_trial_against_the_cards_size(either, node):
    source = "import sys, minicuda as c; c.alloc(int(sys.argv[1]) << 30); c.launch()"
    command = [node.interpreter, node.write("train.py", source), "{}"]
    with either(fit(node, "--search", "1..6", "--", *command, status=0)) as page:
        # The largest value is always near the limit.
        assert words(page, "h1") == "▲ Fits (simulated)"
        assert words(page, "#fit h3").startswith("3 is the largest that fits")
        assert words(page, ".limit") == "the card: 4.0 GiB"
        assert words(page, ".trial.best .value") == "3"
        assert "Every figure is simulated" in words(page, "footer")
        [limit], bars, trials = (
            boxes(page, ".limit"),
            boxes(page, ".need"),
            texts(page, ".trial")[1:],
        )
    values = [int(trial.split()[0]) for trial in trials]
    assert values == sorted(values)
    assert values[-1] > 3
    for value, trial, bar in zip(values, trials, bars, strict=True):
        assert value * GiB <= sizes(trial)[0] < (value + 1) * GiB
        assert ("✓" in trial) == (bar["right"] < limit["right"]) == (value <= 3)


def test_a_job_that_used_no_gpu_has_its_answer_and_its_last_words(either, node):
    with either(fit(node, "--", "sh", "-c", "echo '<img src=x> broke'; exit 3", status=2)) as page:
        assert words(page, "h1") == "▲ Cannot tell (simulated)"
        assert "status 3" in words(page, "#fit h3")
        assert words(page, "#fit pre") == "<img src=x> broke"
        assert texts(page, "nav a") == ["Answer"]
        assert "1970" not in words(page, "body")


def test_a_cards_size_is_one_figure_and_what_its_driver_leaves_is_called_usable(chromium, node):
    script = node.write("train.py", "import minicuda as c; c.alloc(1 << 30); c.launch()")
    with chromium(fit(node, "--", node.interpreter, script, status=0, card="--gpu=t4")) as page:
        assert words(page, "h1") == "✓ Fits (simulated)"
        assert words(page, ".limit").endswith(": 15.0 GiB")
        assert words(page, ".peaks").endswith("capacity 14.6 GiB usable of 15.0 GiB")
