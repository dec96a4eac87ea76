"""Rewrite the manual's tables and chart from the files in `benchmarks/runs`."""

from benchmarks.isolation import ROOT
from benchmarks.publish.chart import draw
from benchmarks.publish.pages import PAGES, refreshed, saved_for
from benchmarks.results import from_json

for page in PAGES:
    page.write_text(refreshed(page))
draw(from_json(saved_for("zen3")["models"]), ROOT / "docs" / "speedups.svg")
