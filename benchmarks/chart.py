"""The races against peers as one SVG: a group of bars for each, with its own scale."""

from xml.sax.saxutils import escape

from benchmarks.results import Result, show, summary
from benchmarks.scenarios import SCENARIOS

_WIDTH = 720
_MARGIN = 24
_BARS_LEFT = 150
_LONGEST_BAR = 480
_BAR_HEIGHT = 14
_ROW_HEIGHT = 19
_GROUP_GAP = 26
_OURS, _THEIRS, _INK, _FAINT = "#0969da", "#b6bec7", "#1f2328", "#59636e"


def render(results: dict[str, Result]) -> str:
    subtitle = "Medians. Each group has its own scale, and all hosts share one machine's cores."
    parts = [
        _text(_MARGIN, 34, "sshlaunch and its peers: shorter is faster", size=17, bold=True),
        _text(_MARGIN, 54, subtitle, colour=_FAINT),
    ]
    y = 62
    for name, scenario in SCENARIOS.items():
        if not scenario.charted or name not in results:
            continue
        y += _GROUP_GAP
        parts.append(_text(_MARGIN, y, scenario.title.replace("`", ""), size=13, bold=True))
        y += 9
        times = {contender: summary(results[name], contender) for contender in results[name]["samples"]}
        for contender, seconds in times.items():
            parts += _bar(y, contender, seconds, _LONGEST_BAR * seconds / max(times.values()))
            y += _ROW_HEIGHT
    height = y + _MARGIN - 4
    size = f'width="{_WIDTH}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {height}" role="img"'
            ' font-family="Helvetica, Arial, sans-serif">',
            "<title>Median times of sshlaunch and its peers</title>",
            # Its own background keeps it legible on a dark page.
            f'<rect {size} rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _bar(y: int, contender: str, seconds: float, length: float) -> list[str]:
    ours = contender == "sshlaunch"
    fill, ink = (_OURS, _OURS) if ours else (_THEIRS, _FAINT)
    baseline = y + _BAR_HEIGHT - 3
    return [
        _text(_BARS_LEFT - 8, baseline, contender, colour=ink, bold=ours, anchor="end"),
        f'<rect x="{_BARS_LEFT}" y="{y}" width="{length:.1f}" height="{_BAR_HEIGHT}" rx="2" fill="{fill}"/>',
        _text(_BARS_LEFT + length + 6, baseline, show(seconds), colour=ink, bold=ours),
    ]


def _text(
    x: float,
    y: int,
    words: str,
    *,
    size: int = 12,
    colour: str = _INK,
    bold: bool = False,
    anchor: str = "start",
) -> str:
    style = f'font-size="{size}" font-weight="{"bold" if bold else "normal"}" fill="{colour}"'
    return f'<text x="{x:.0f}" y="{y}" {style} text-anchor="{anchor}">{escape(words)}</text>'
