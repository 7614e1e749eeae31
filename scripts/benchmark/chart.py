"""The README's chart of time to ready, as SVG."""

from html import escape

from benchmark.table import Table, rounded

WIDTH = 720
MARGIN = 16
LABEL_WIDTH = 170
# Room for the longest bar's caption.
CAPTION_WIDTH = 170
HEADING_HEIGHT = 60
ROW_HEIGHT = 32
BAR_HEIGHT = 20


def draw(table: Table, highlight: str) -> str:
    """One bar a row, from zero on a linear scale. It brings its own background, so it reads on a dark page too."""
    rows = sorted(table.rows.items(), key=lambda row: row[1]["ready s"])
    scale = (WIDTH - LABEL_WIDTH - CAPTION_WIDTH - MARGIN) / rows[-1][1]["ready s"]
    height = HEADING_HEIGHT + len(rows) * ROW_HEIGHT + MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f"<title>Time to ready: {escape(table.title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        f'<text x="{MARGIN}" y="26" font-size="15" font-weight="600">Time to ready (shorter is better)</text>',
        f'<text x="{MARGIN}" y="45" fill="#59636e">{escape(table.title)}</text>',
    ]
    for index, (name, figures) in enumerate(rows):
        top, length = HEADING_HEIGHT + index * ROW_HEIGHT, max(1, figures["ready s"] * scale)
        colour = "#0969da" if name == highlight else "#8c959f"
        requests = f"{figures['requests']:,.0f} request{'' if figures['requests'] == 1 else 's'}"
        caption = f"{rounded(figures['ready s'])} s, {requests}"
        parts += [
            f'<text x="{LABEL_WIDTH - 10}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + length + 8:.1f}" y="{top + 15}">{caption}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])
