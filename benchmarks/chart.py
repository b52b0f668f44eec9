"""Draws the rows of the geometric mean as an SVG bar chart."""

import math
from collections.abc import Mapping
from html import escape

WIDTH, LEFT, RIGHT, TOP, STEP = 820, 330, 130, 58, 17
FASTER, SLOWER, INK, RULE = "#2a78b5", "#d9822b", "#24292f", "#8c959f"


def draw(ratios: Mapping[str, tuple[float, str]], caption: str) -> str:
    """`ratios` gives, for each row, cudaly's time over the fastest rival's and that rival's name."""
    scale = (WIDTH - LEFT - RIGHT) / max(1, math.ceil(4 * max(ratio for ratio, _ in ratios.values())) / 4)
    bottom, level = TOP + STEP * len(ratios), LEFT + scale
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 32}" fill="white"/>',
        _text(16, 24, "Compiled cudaly's time as a share of the fastest rival's (shorter is better)", size=15),
        _text(level, TOP - 8, "the same time", anchor="middle"),
        f'<rect x="{level:.0f}" y="{TOP - 3}" width="1" height="{bottom - TOP + 3}" fill="{RULE}"/>',
    ]
    for index, (name, (ratio, rival)) in enumerate(ratios.items()):
        y, colour = TOP + STEP * index, FASTER if ratio <= 1 else SLOWER
        parts += [
            _text(LEFT - 10, y + 11, name.replace("`", ""), anchor="end"),
            f'<rect x="{LEFT}" y="{y + 1}" width="{ratio * scale:.0f}" height="{STEP - 6}" fill="{colour}"/>',
            _text(WIDTH - RIGHT + 10, y + 11, f"{ratio:.2f} of {rival}"),
        ]
    parts.append(_text(16, bottom + 20, caption))
    size = f'width="{WIDTH}" height="{bottom + 32}" viewBox="0 0 {WIDTH} {bottom + 32}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, *, anchor: str = "start", size: int = 12) -> str:
    style = f'font-size="{size}" text-anchor="{anchor}" fill="{INK}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words, quote=False)}</text>'
