"""Draw docs/performance.svg from the first table of docs/performance.md: the engine's lead over TurboMind."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLORS = ["#0072b2", "#e69f00", "#009e73"]
# In pixels: the picture's width, the plot's corner, a lead of 1, a bar's height and a workload's.
WIDTH, LEFT, TOP, UNIT, BAR, ROW = 720, 130, 66, 140, 11, 42


def read_leads() -> tuple[list[str], dict[str, list[float]]]:
    """The models, and for each workload but `ready`, how many times as fast the engine is on each."""
    rows = re.findall(r"^\|(.*)\|$", (DOCS / "performance.md").read_text().split("\n## ")[1], re.MULTILINE)
    header, *table = [[cell.strip(" `") for cell in row.split("|")] for row in rows]
    leads = {}
    for name, unit, *cells in table:
        pairs = [re.findall(r"[\d.]+", cell.replace(",", "")) for cell in cells]
        if name != "ready" and all(len(pair) == 2 for pair in pairs):
            leads[name] = [(float(ours) / float(peer)) ** (-1 if unit == "ms" else 1) for ours, peer in pairs]
    return header[2:], leads


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{color}"/>'


def main() -> None:
    models, leads = read_leads()
    bottom = TOP + ROW * len(leads)
    title = "Rankwise's speed as a multiple of TurboMind's, one H100, bf16"
    shapes = [box(0, 0, WIDTH, bottom + 28, "#fff"), text(LEFT, 24, title, 'font-size="14" font-weight="bold"')]
    for index, (model, color) in enumerate(zip(models, COLORS, strict=True)):
        shapes += [box(LEFT + UNIT * index, 38, BAR, BAR, color), text(LEFT + UNIT * index + 16, 48, model)]
    for row, (name, values) in enumerate(leads.items()):
        shapes.append(text(LEFT - 8, TOP + ROW * row + 20, name, 'text-anchor="end"'))
        for index, (lead, color) in enumerate(zip(values, COLORS, strict=True)):
            y = TOP + ROW * row + BAR * index
            shapes.append(box(LEFT, y, UNIT * lead, BAR - 1, color))
            shapes.append(text(LEFT + UNIT * lead + 4, y + 9, f"{lead:.2f}", 'font-size="10"'))
    shapes.append(box(LEFT + UNIT, TOP - 6, 1, bottom - TOP + 6, "#222"))
    shapes.append(text(LEFT + UNIT, bottom + 16, "TurboMind = 1", 'text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{bottom + 28}" viewBox="0 0 {WIDTH} {bottom + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    (DOCS / "performance.svg").write_text("\n".join([opening, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
