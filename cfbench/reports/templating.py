"""The Jinja environment of all pages. It escapes every value in HTML."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape

from cfbench.console import printable
from cfbench.reports import cells, marking, tables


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
    found.filters |= {"printable": printable}
    found.globals |= {"band": cells.band, "heat": marking.heat, "changes": marking.changes, "legend": tables.LEGEND}
    return found
