"""The Jinja environment of all pages. It escapes every value in HTML, and the `md` filter does in Markdown."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape

from cfbench.console import printable
from cfbench.reports import marking, tables
from cfbench.reports.markdown import markdown_table, markdown_text


@cache
def environment() -> Environment:
    found = Environment(
        loader=ChoiceLoader([PackageLoader("cfbench.reports"), PackageLoader("cfbench.site")]),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    found.filters |= {"md": markdown_text, "md_table": markdown_table, "printable": printable}
    found.globals |= {"heat": marking.heat, "changes": marking.changes, "legend": tables.LEGEND}
    return found
