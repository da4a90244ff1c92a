"""Fill the dashboard's templates."""

from collections.abc import Mapping
from functools import cache
from urllib.parse import parse_qsl, quote, urlencode

import jinja2

from foldline.console import chart, fates, reading, wording
from foldline.store import queries


def render(template: str, query: Mapping[str, str], **values: object) -> str:
    """The query's `from` is that of the list of conversations. Every link hands it on, so the way back is kept."""
    listing = query.get("from", "")

    def link(*path: object, **parameters: object) -> str:
        given = {name: value for name, value in ({"from": listing} | parameters).items() if value not in ("", None)}
        return "/ui/" + "/".join(quote(str(part), safe="") for part in path) + "?" * bool(given) + urlencode(given)

    values |= {"link": link, "listing": listing, "back": urlencode(parse_qsl(listing))}
    return wording.visible(_templates().get_template(f"{template}.html").render(values))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": wording, "plot": chart, "reading": reading, "meanings": fates.MEANINGS}
    environment.globals |= {"origin": fates.origin}
    environment.globals |= {"net_saved": queries.net_saved, "net_saved_cost": queries.net_saved_cost}
    environment.filters |= {"amount": wording.amount, "exact": "{:,}".format, "line": wording.one_line}
    environment.filters |= {"money": wording.money}
    return environment
