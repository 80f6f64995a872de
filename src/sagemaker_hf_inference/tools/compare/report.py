"""Show a comparison's tally: as lines for the terminal, or as one HTML page that loads and runs nothing."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from sagemaker_hf_inference.codecs.text import printable
from sagemaker_hf_inference.tools.compare.tally import Histogram, Outcome, Tally

_SHOWN = 10
_PERCENTILES = {"Median ms": 50, "p95 ms": 95, "p99 ms": 99}
_WIDTH, _HEIGHT, _MARGIN = 720, 150, 30
_COLOURS = ("#1f6fb2", "#d9822b")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #1c2128 }
body, pre { overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1rem 0 }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #d0d7de }
pre { white-space: pre-wrap; background: #f6f8fa; padding: .5rem; margin: 0 0 .5rem }
svg { max-width: 100%; font-size: 12px }
figure { margin: 1.5rem 0 }
details { border-top: 1px solid #d0d7de; padding: .5rem 0 }
h3 { font-size: 1rem; margin: .5rem 0 0 }
"""


def lines(tally: Tally) -> Iterator[str]:
    rows = [*_sides(tally), "", *_aligned(_counts(tally)), "", *_notes(tally)]
    if latencies := _latencies(tally):
        rows += ["", *_aligned([["", *_PERCENTILES], *latencies])]
    if worst := tally.worst[:_SHOWN]:
        rows += [
            "",
            "The worst differences:",
            *(row for case in worst for row in (f"  {case.name}", f"    {case.summary}")),
        ]
    for row in [*rows, "", _conclusion(tally)]:
        yield _encodable(printable(row.replace("\n", " ")), sys.stdout.encoding)


def _sides(tally: Tally) -> list[str]:
    return [f"New: {tally.new}", f"Old: {tally.old or 'the captured answers'}"]


def _conclusion(tally: Tally) -> str:
    same, different = tally.counts[Outcome.SAME], tally.counts[Outcome.DIFFERENT]
    if tally.stopped:
        return f"Stopped early. {tally.stopped}"
    if not same + different:
        return "No answers could be compared."
    # Rounding down keeps one difference in a million from showing as 100%.
    share = f"{same:,} of {same + different:,} answers agree ({10_000 * same // (same + different) / 100:g}%)"
    return share + (", but some records could not be read." if tally.counts[Outcome.UNREADABLE] else ".")


def _counts(tally: Tally) -> list[list[str]]:
    shown = (one for one in Outcome if tally.counts[one] or one in (Outcome.SAME, Outcome.DIFFERENT))
    return [[outcome.value, f"{tally.counts[outcome]:,}"] for outcome in shown]


def _notes(tally: Tally) -> Iterator[str]:
    if tally.only_in_numbers:
        others = tally.counts[Outcome.DIFFERENT] - tally.only_in_numbers
        yield f"{tally.only_in_numbers:,} differ only in scores or vectors, and {others:,} in a label, a text or more."
    if tally.gaps:
        yield f"Scores are up to {tally.gaps.largest:.2g} apart. The tolerance is {tally.meaning.tolerance:g}."
    if tally.distances:
        yield f"The lowest cosine is {1 - tally.distances.largest:.6f}. The limit is {tally.meaning.min_cosine:g}."
    for place, kind in tally.left_out.items():
        yield f"Not compared: {place[:200]} ({kind})."
    for outcome, note in tally.firsts.items():
        yield f"{outcome.value}; the first is {note}"
    if tally.new_seconds and not tally.old:
        yield "SageMaker captures no latency. For that of the old server, add --against with its endpoint's name."


def _latencies(tally: Tally) -> list[list[str]]:
    return [
        [name, *(f"{1000 * seconds.percentile(percent):.1f}" for percent in _PERCENTILES.values())]
        for name, seconds in _timed(tally).items()
    ]


def _timed(tally: Tally) -> dict[str, Histogram]:
    both = {"New": tally.new_seconds, "Old": tally.old_seconds}
    return {name: seconds for name, seconds in both.items() if seconds}


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for title, *cells in rows:
        yield "  ".join([title.ljust(first), *map(str.rjust, cells, others)])


def _encodable(text: str, encoding: str = "utf-8") -> str:
    """JSON can hold half of a surrogate pair, which even UTF-8 cannot."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def page(tally: Tally) -> str:
    """Every text goes in as an element's text, which is escaped as it is written."""
    html = Element("html", lang="en")
    head, body = SubElement(html, "head"), SubElement(html, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    _add(head, "title", _conclusion(tally))
    _add(head, "style", _STYLE)
    _add(body, "h1", _conclusion(tally))
    for side in _sides(tally):
        _add(body, "div", side)
    _add_table(body, [], _counts(tally))
    for note in _notes(tally):
        _add(body, "p", note)
    if tally.gaps:
        _add_plot(body, {"Answers, by the largest gap between their scores": tally.gaps}, 2, tally.meaning.tolerance)
    if tally.distances:
        _add_plot(body, {"Answers, by 1 minus their lowest cosine": tally.distances}, 2, 1 - tally.meaning.min_cosine)
    if latencies := _latencies(tally):
        _add(body, "h2", "Latency")
        _add_table(body, ["", *_PERCENTILES], latencies)
        _add_plot(body, _timed(tally), 10, unit=" s")
    if worst := tally.worst:
        _add(
            body,
            "h2",
            "The differences"
            if len(worst) == tally.counts[Outcome.DIFFERENT]
            else f"The {len(worst)} worst differences",
        )
    for case in worst:
        details = SubElement(body, "details")
        _add(details, "summary", f"{case.name}: {case.summary}")
        for title, text in {"Request": case.request, "Old answer": case.before, "New answer": case.after}.items():
            _add(details, "h3", title)
            _add(details, "pre", text)
    return "<!doctype html>\n" + _encodable(tostring(html, "unicode", "html"))


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    element.text = text
    return element


def _add_table(parent: Element, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = SubElement(parent, "table")
    for cells in filter(None, [titles, *rows]):
        row = SubElement(table, "tr")
        for cell in cells:
            _add(row, "th" if cells is titles else "td", cell)


def _add_plot(parent: Element, series: Mapping[str, Histogram], bins: int, limit: float = 0, unit: str = "") -> None:
    """Histograms on a logarithmic axis with `bins` to a decade, and a line at the `limit` if there is one."""
    counts = [one.counts(bins) for one in series.values()]
    used = [number / bins for one in counts for number in one] + ([math.log10(limit)] if limit > 0 else [])
    first, last = math.floor(min(used)), math.floor(max(used)) + 1
    decade, tallest = (_WIDTH - 2 * _MARGIN) / (last - first), max(max(one.values()) for one in counts)

    def x_of(power: float) -> float:
        return round(_MARGIN + (power - first) * decade, 1)

    figure = SubElement(parent, "figure")
    for name, colour in zip(series, _COLOURS, strict=False):
        _add(figure, "div", f"■ {name}", style=f"color: {colour}")
    size = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT + 20}", "width": _WIDTH}
    svg = _add(figure, "svg", role="img", aria_label=", ".join(series), **size)
    for one, colour in zip(counts, _COLOURS, strict=False):
        for number, count in one.items():
            height = round(max(2, (_HEIGHT - 15) * count / tallest), 1)  # a single answer must show
            shape = {"x": x_of(number / bins), "y": _HEIGHT - height, "width": round(decade / bins - 1, 1)}
            _add(_add(svg, "rect", height=height, fill=colour, opacity=0.75, **shape), "title", f"{count:,}")
            if count == tallest:
                _add(svg, "text", f"{count:,}", x=shape["x"], y=11)
    _add(svg, "path", d=f"M{x_of(first)} {_HEIGHT}H{x_of(last)}", stroke="gray")
    for power in range(first, last + 1):
        _add(svg, "text", f"{10.0**power:g}{unit}", x=x_of(power), y=_HEIGHT + 15, text_anchor="middle")
    if limit > 0:
        _add(svg, "path", d=f"M{x_of(math.log10(limit))} 0V{_HEIGHT}", stroke="firebrick", stroke_dasharray=4)
        _add(svg, "text", "limit", x=x_of(math.log10(limit)) + 4, y=25, fill="firebrick")
