"""A bar chart of time and size, as SVG."""

from html import escape

from .bench import Result

ROW, LABELS, BARS, GAP = 22, 300, 190, 80


def render(results: dict[str, Result]) -> str:
    width, height = LABELS + 2 * (BARS + GAP), ROW * (len(results) + 2)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    columns = {
        "Seconds": [(result.seconds, f"{result.seconds:.1f}") for result in results.values()],
        "Size in MiB": [(result.size_mib, f"{result.size_mib:.0f}") for result in results.values()],
    }
    for row, name in enumerate(results, 2):
        parts.append(f'<text x="{LABELS - 8}" y="{row * ROW}" text-anchor="end">{escape(name)}</text>')
    for column, (title, values) in enumerate(columns.items()):
        left, longest = LABELS + column * (BARS + GAP), max(values)[0]
        parts.append(f'<text x="{left}" y="{ROW}" font-weight="bold">{title}</text>')
        for row, (name, (value, text)) in enumerate(zip(results, values), 2):
            length, colour = BARS * value / longest, "#1f6feb" if name.startswith("pbackup") else "#9aa4af"
            parts.append(f'<rect x="{left}" y="{row * ROW - 12}" width="{length:.1f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{left + length + 5:.1f}" y="{row * ROW}">{text}</text>')
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", ""])
