"""report.html: a self-contained page.

The `*_sections` modules convert a `ReportContext` to `Section` objects, which the template
renders as tables, or as SVG with the coordinates from `charts`.
"""

from pathlib import Path

from jinja2 import Environment, PackageLoader

from podium.atomic_write import write_atomically
from podium.report import charts, data_sections, error_sections, model_sections
from podium.report.context import ReportContext

__all__ = ["ReportContext", "write_report"]

MAX_TABLE_ROWS = 200


def write_report(context: ReportContext, path: Path) -> None:
    """Render the report of the run in `context`, and write it atomically to `path`."""
    examples = context.examples
    rows = context.rows
    sections = [*context.explanations, *examples.sections]
    chapters = {
        "Models": [
            *model_sections.build_leaderboard_sections(context),
            *model_sections.build_member_sections(context),
        ],
        "Predictions": [
            *error_sections.build_worst_error_sections(context),
            *model_sections.build_error_sections(context),
            *examples.describe(rows, context.predictions[rows]),
            *(section for section in sections if section.chapter == "Predictions"),
        ],
        "Features": [section for section in sections if section.chapter == "Features"],
        "Data": data_sections.build_data_sections(context),
        "Time": model_sections.build_timing_sections(context),
    }
    environment = Environment(loader=PackageLoader("podium.report", "."), autoescape=True, trim_blocks=True)
    environment.filters |= {
        "format_cell": charts.format_cell,
        "compute_bar_widths": charts.compute_bar_widths,
        "build_plot": charts.build_plot,
        "build_strip_plot": charts.build_strip_plot,
    }
    template = environment.get_template("report.html.jinja")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            template.render(result=context.result, chapters=chapters, max_rows=MAX_TABLE_ROWS), "utf-8"
        )
