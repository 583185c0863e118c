"""An `inspect` report as one HTML page, with no script and nothing to fetch."""

import base64
import html
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from recordio.analysis.visualization import text_report
from recordio.analysis.visualization.contact_sheet import Tile
from recordio.formatting import escape_unprintable, format_count, format_size
from recordio.reports import ClassReport, InspectionReport, KeyReport

_MOST_ROWS = 1000
_CHART_WIDTH, _CHART_HEIGHT = 180, 34
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --bar: #3b7dd8; --faint: #8882; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin: 0; overflow-wrap: anywhere } h2 { margin: 2.2rem 0 .2rem; font-size: 1.2rem }
.note { opacity: .7; margin: 0 0 .8rem; overflow-wrap: anywhere }
.facts { display: flex; flex-wrap: wrap; gap: .8rem; margin: 1.2rem 0 }
.facts div { background: var(--faint); border-radius: .5rem; padding: .6rem 1rem; min-width: 6rem }
.facts strong { display: block; font-size: 1.45rem }
.warning { border-left: 4px solid #e69f00; background: #e69f0018; padding: .5rem .8rem }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .35rem .9rem .35rem 0; border-bottom: 1px solid var(--line) }
th { font-size: .85rem; opacity: .7 } td { font-variant-numeric: tabular-nums }
td:first-child, td:nth-child(5) { overflow-wrap: anywhere; min-width: 5rem }
pre { background: var(--faint); border-radius: .5rem; padding: 1rem; overflow: auto }
svg { display: block; font-size: 11px } rect { fill: var(--bar) } text { fill: currentColor }
.bar { background: var(--bar); height: .8rem; border-radius: 0 2px 2px 0 }
.images { display: grid; grid-template-columns: repeat(auto-fill, 128px); gap: .5rem }
figure { margin: 0; text-align: center }
img { width: 128px; height: 128px; object-fit: contain; background: var(--faint); display: block }
figcaption { font-size: 12px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
</style>
"""


class _Markup(str):
    """Text that this module made. All other text is escaped."""


def _text(value: str) -> str:
    return value if isinstance(value, _Markup) else html.escape(escape_unprintable(value))


def _section(title: str, note: str, body: str) -> str:
    return f'<h2>{title}</h2>\n<p class="note">{_text(note)}</p>\n{body}'


def _table(headings: Iterable[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    cells = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows[:_MOST_ROWS])
    body = "".join(f"<tr>{row}</tr>\n" for row in cells)
    more = f"<p>And {len(rows) - _MOST_ROWS:,} more.</p>" if len(rows) > _MOST_ROWS else ""
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>{more}'


def _histogram(about: KeyReport) -> _Markup:
    """With the least and the most below its ends."""
    if not (counts := about["histogram"]):
        return _Markup("")
    tallest, width, parts = max(counts), _CHART_WIDTH / len(counts), []
    for at, count in enumerate(counts):
        height = max(_CHART_HEIGHT * count / tallest, 1) if count else 0
        corner = f'x="{at * width:.1f}" y="{_CHART_HEIGHT - height:.1f}"'
        parts.append(f'<rect {corner} width="{width - 1:.1f}" height="{height:.1f}"/>')
    is_sizes = "sizes" in about
    low, high = map(format_size, about["sizes"]) if is_sizes else map(_short, about["range"])
    below = f'y="{_CHART_HEIGHT + 12}"'
    parts.append(f"<text {below}>{low}</text>")
    parts.append(f'<text x="{_CHART_WIDTH}" {below} text-anchor="end">{high}</text>')
    label = f"Histogram of {'sizes' if is_sizes else 'values'} from {low} to {high}"
    size = f'width="{_CHART_WIDTH}" height="{_CHART_HEIGHT + 15}"'
    return _Markup(f'<svg {size} role="img" aria-label="{label}">{"".join(parts)}</svg>')


def _short(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) and abs(number) < 1e8 else f"{number:.4g}"


def _figure(tile: Tile) -> str:
    file = io.BytesIO()
    tile.image.save(file, "JPEG", quality=85)
    source = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    caption = _text(f"label {tile.caption}" if tile.caption.isdigit() else tile.caption)
    return f'<figure><img src="{source}" alt=""><figcaption>{caption}</figcaption></figure>'


def _classes(classes: ClassReport, names: Sequence[str]) -> str:
    counts, numbers = classes["counts"], {name: str(n) for n, name in enumerate(names)}
    largest, total, rows = max(counts.values()), sum(counts.values()), []
    for name, count in counts.items():
        bar = _Markup(f'<div class="bar" style="width:{24 * count / largest:.2f}rem"></div>')
        label = (name, numbers.get(name, "")) if names else (name,)
        rows.append((*label, f"{count:,}", f"{count / total:.1%}", bar))
    headings = ("class", "label") if names else ("label",)
    note = f"How often each value of {classes['key']!r} occurs."
    is_unnamed = not names and all(name.lstrip("-").isdigit() for name in counts)
    note += " The data doesn't name its classes." * is_unnamed
    return _section("Classes", note, _table((*headings, "count", "share", ""), rows))


def _facts(report: InspectionReport) -> str:
    classes = len(report["classes"]["counts"]) if report["classes"] else 0
    counts = [(report["records"], "record"), (len(report["shards"]), "shard")]
    counts += [(len(report["keys"]), "key"), *[(classes, "class")] * bool(classes)]
    facts = [format_count(*pair).split() for pair in counts] + [
        [format_size(report["bytes"]), "stored"]
    ]
    cards = "".join(f"<div><strong>{number}</strong>{noun}</div>" for number, noun in facts)
    return f'<div class="facts">{cards}</div>'


def _code(report: InspectionReport, given: Mapping[str, object]) -> str:
    features = str(report["features"]).replace("features=", "features = ", 1)
    splits = sorted({shard["split"] or "" for shard in report["shards"]})
    options = {name: value for name, value in given.items() if value}
    if len(splits) > 1:
        options.setdefault("split", "train" if "train" in splits else splits[-1])
    more = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"from recordio import *\n\n{features}\ndataset = Dataset(path, features{more})"


def _parts(
    report: InspectionReport,
    name: str,
    tiles: list[Tile],
    class_names: Sequence[str],
    given: Mapping[str, object],
) -> Iterator[str]:
    yield f"{_HEAD}<title>{_text(name)}: a TFRecord dataset</title>\n<h1>{_text(name)}</h1>"
    kinds = " and ".join(report["payloads"]) or "no"
    yield f'<p class="note">A TFRecord dataset of {kinds} records, described by recordio.</p>'
    yield _facts(report)
    yield from (f'<p class="warning">{_text(line)}</p>' for line in text_report.warnings(report))
    if tiles:
        figures = f'<div class="images">{"".join(map(_figure, tiles))}</div>'
        yield _section("Images", "The first ones of each shard.", figures)
    if report["classes"]:
        yield _classes(report["classes"], class_names)
    if report["keys"]:
        charts = map(_histogram, report["keys"].values())
        rows = [(*r, chart) for r, chart in zip(text_report.key_rows(report), charts, strict=True)]
        note = "What the records hold. Histograms are of a sample; for bytes, they show sizes."
        yield _section("Keys", note, _table((*text_report.KEY_HEADINGS, "histogram"), rows))
    shards = text_report.shard_rows(report)
    folder = "".join(os.path.commonprefix([row[0] for row in shards]).rpartition("/")[:2])
    shards = [(row[0].removeprefix(folder), *row[1:]) for row in shards]
    note = f"The files, in {folder}" if folder else "The files."
    yield _section("Shards", note, _table(text_report.SHARD_HEADINGS, shards))
    if report["features"]:
        code = f"<pre>{html.escape(_code(report, given))}</pre>"
        yield _section("To read it", "In Python, with path set to where the files are.", code)


def page(
    report: InspectionReport,
    name: str,
    tiles: list[Tile],
    class_names: Sequence[str],
    given: Mapping[str, object],
) -> str:
    """`given` has the options with which the shards were opened."""
    return "\n".join(_parts(report, name, tiles, class_names, given)) + "\n</html>\n"
