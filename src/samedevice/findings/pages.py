"""The page of each rule, which serves `explain`, the manual and SARIF's help alike."""

from importlib.resources import files

from samedevice.findings.catalogue import Rule


def page(rule: Rule) -> str:
    """Markdown: a title, one sentence, then the sections Why, Example and Fix."""
    return (files("samedevice.findings") / "pages" / f"{rule}.md").read_text(encoding="utf-8")


def summary(rule: Rule) -> str:
    """The page's first sentence, on one line."""
    return " ".join(page(rule).split("\n\n")[1].split())
