"""The README's example runs, and the docs link to files that exist."""

import re
from pathlib import Path

import pytest

from tests.support.oracle import check_routed_moe

ROOT = Path(__file__).parents[1]


def test_the_example_gives_the_right_result(device):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example.replace("torch.cuda.is_available()", str(device == "cuda")), names)
    x, logits, experts, routing = (
        names["x"],
        names["logits"],
        names["experts"],
        names["fm"].Routing(4),
    )
    weights, ids = names["fm"].route(logits, routing)
    assert names["y"].equal(check_routed_moe(x, weights, ids, experts))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
