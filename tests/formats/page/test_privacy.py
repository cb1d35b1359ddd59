"""Text from a trace stays text, and --redact leaves no private word in the file."""

import json
import re

from harness import MiB
from harness.jobs import HOSTILE_FUNCTION, HOSTILE_HOST, starve_with_hostile_names

from .support import in_a_browser, page_of, texts, value, words

pytestmark = in_a_browser


def take_census(node, first_key, second_key, rank=0):
    """A trace with a census whose keys are anything, as one from elsewhere can have."""
    env = {"USER": "wombatuser", "GPUWATCH_RUN": "numbatrun"}
    env |= {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2}
    source = "import minicuda\ndef run_of_wombatuser(): minicuda.alloc(1)\nrun_of_wombatuser()"
    job = node.python(node.write("wombatuser/train.py", source), env=env)
    model = ["models", f"[{second_key!r}]"]
    census = {
        "ev": "census", "t": 1, "trigger": "request", "complete": True,
        "holders": [{"path": ["results", f"[{first_key!r}]"]}, {"path": model}],
        "modules": [{"path": model}, {"path": [".quokkahost_head"], "parent": 0}],
        "rows": [
            {"gpu": 0, "holder": 0, "bytes": 300 * MiB, "tensors": 1},
            {"gpu": 0, "holder": 1, "role": "weights", "module": 1, "bytes": MiB, "tensors": 1},
        ],
    }  # fmt: skip
    [trace] = node.trace_dir.glob(f"*pid{job.pid}-*")
    with trace.open("a") as file:
        file.write(json.dumps(census) + "\n")


def test_hostile_names_stay_text(chromium, node):
    starve_with_hostile_names(node)
    file = page_of(node)
    with chromium(file) as page:
        page.get_by_label("Show libraries' frames").check()
        page.locator("a.moment").first.click()
        text = page.locator("main").text_content() + page.locator("header").text_content()
        assert HOSTILE_HOST in text
        assert HOSTILE_FUNCTION in text
        assert "<img src=x onerror=alert(2)>" in words(page, ".tip")
        assert not re.search("[\x1b\u202e]", text)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 3)
    with chromium(file, java_script_enabled=False) as page:
        assert "warning[stray-context]" in page.locator("pre").inner_text()
        assert page.locator("img").count() == 0


def test_a_hostile_key_stays_text(either, node):
    take_census(node, "<img src=x>", "</script><b>")
    with either(page_of(node)) as page:
        assert "results['<img src=x>']" in texts(page, ".census td code")
        assert "models['</script><b>']" in words(page, ".modules")
        assert page.evaluate("() => [document.images.length, document.scripts.length]") == [0, 3]


def test_a_redacted_page_has_no_host_user_or_key(either, node):
    private = [
        "quokkahost",
        "bilbyhost",
        "dingocorp",
        "wombatuser",
        "numbatrun",
        "patient_echidna",
        "galah_key",
    ]
    node.configure(hostname="quokkahost.dingocorp.invalid")
    for rank, each in enumerate([node, node.peer(hostname="bilbyhost")]):
        take_census(each, "patient_echidna", "galah_key", rank=rank)

    plain = page_of(node).read_text()
    assert [word for word in private if word not in plain] == []
    file = page_of(node, "--redact")
    assert [word for word in [*private, str(node.dir)] if word in file.read_text().lower()] == []
    with either(file) as page:
        assert "results[<key 1>]" in texts(page, ".census td code")
        assert "models[<key 2>].redacted_head" in words(page, ".modules")
        assert words(page, "header #redacted").startswith("● redacted")
        page.fill("#rank", "1")
        assert words(page, "#found").startswith("rank 1: host-2,")
        assert value(page, "#node").startswith("host-2")
