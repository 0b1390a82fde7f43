"""The chart of docs/performance.md, drawn from that page's first table."""

import math
import re

_ROW = re.compile(r"^\| (`\w+`[^|]*) \| [^|]+ \| ([\d.]+)[^|]* \| ([\d.]+), [^|]+ \|$", re.MULTILINE)
_TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16)
_TOP, _STEP = 34, 24


def _x(ratio):
    return round(430 + 58 * math.log2(ratio))


def chart(page):
    rows = _ROW.findall(page.partition("\n## ")[0])
    bottom = _TOP + _STEP * len(rows)
    size = f'width="700" height="{bottom + 26}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="#fff"/>',
        '<text x="8" y="18" font-weight="bold">The baseline\'s cost over ours: right is better. '
        "The black mark is the target, and orange misses it.</text>",
    ]
    for tick in _TICKS:
        parts.append(f'<path d="M{_x(tick)} {_TOP}V{bottom}" stroke="{"#888" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for place, (name, ratio, target) in enumerate(rows):
        y, colour = _TOP + _STEP * place + _STEP // 2, "#26b" if float(ratio) >= float(target) else "#d71"
        parts += [
            f'<text x="8" y="{y + 4}">{name.replace("`", "")}</text>',
            f'<text x="240" y="{y + 4}" text-anchor="end">{ratio}</text>',
            f'<path d="M{_x(1)} {y}H{_x(float(ratio))}" stroke="{colour}" stroke-width="12"/>',
            f'<path d="M{_x(float(target))} {y - 10}v20" stroke="#000" stroke-width="2"/>',
        ]
    return "\n".join([*parts, "</svg>\n"])
