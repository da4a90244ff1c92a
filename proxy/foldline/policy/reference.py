"""The policy's JSON Schema, and the reference page made from it."""

import json
from typing import Any

from foldline.policy.adjustments import ADJUSTABLE
from foldline.policy.document import Document
from foldline.policy.presets import PRESETS
from foldline.policy.settings import Settings
from foldline.policy.table import flattened

Schema = dict[str, Any]

_INTRODUCTION = """\
# Policy reference

<!-- Made by `foldline policy schema --markdown`. Edit the models in proxy/foldline/policy, not this page. -->

Every key of a policy file. [The guide](policy.md) shows how they work together."""
_HEADINGS = {
    "Document": "Top level",
    "Settings": "defaults",
    "Budgets": "budgets",
    "Quota": "quota",
    "Hook": "hooks",
    "ModelLimits": "models",
    "Price": "price",
    "PriceStep": "step",
    "Rule": "rules",
    "Match": "match",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
_NO_REAL_LIMIT = 10**9


def schema() -> Schema:
    # The published schema names this table after its key, `match`, not after its class.
    tables = json.loads(json.dumps(Document.model_json_schema()).replace("RuleMatch", "Match"))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **tables, "title": "Policy"}


def markdown() -> str:
    top = schema()
    tables = {"Document": top, **top["$defs"]}
    sections = [_section(name, tables[name]) for name in sorted(tables, key=list(_HEADINGS).index)]
    presets = [f"| `{name}` | {_preset(settings) or 'The defaults above.'} |" for name, settings in PRESETS.items()]
    adjustable = ", ".join(f"`{key}`" for key in ADJUSTABLE)
    return "\n\n".join(
        [
            _INTRODUCTION,
            *sections,
            "## Presets",
            "\n".join(["| Name | Settings |", "|---|---|", *presets]),
            "## What a client may adjust",
            f"With `x-foldline-policy`, unless locked: {adjustable}.",
        ]
    )


def _section(name: str, table: Schema) -> str:
    inherited = Settings.model_fields if name == "Rule" else {}
    rows = [
        f"| `{key}` | {_kind(field)} | {_default(table, key)} | {field['description']} |"
        for key, field in table["properties"].items()
        if key not in inherited
    ]
    head = f"## {_HEADINGS[name]}\n\n{table['description']}\n\n| Key | Value | Default | Meaning |\n|---|---|---|---|"
    return "\n".join([head, *rows])


def _kind(field: Schema) -> str:
    if "$ref" in field:
        heading = _HEADINGS[field["$ref"].rpartition("/")[2]]
        return f"[table](#{heading})"
    if "anyOf" in field:
        return " or ".join(_kind(option) for option in field["anyOf"] if option.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{json.dumps(value)}`" for value in field.get("enum", [field.get("const")]))
    if field["type"] == "array":
        return f"list of {_kind(field['items'])}"
    if field["type"] == "object":
        return f"by name: {_kind(field['additionalProperties'])}"
    bounds = [
        f"{sign} {field[key]:,g}" for key, sign in _BOUNDS.items() if field.get(key, _NO_REAL_LIMIT) < _NO_REAL_LIMIT
    ]
    kind = "text" if field["type"] == "string" else field["type"]
    return "regex" if field.get("format") == "regex" else f"{kind} {', '.join(bounds)}".strip()


def _default(table: Schema, key: str) -> str:
    default = table["properties"][key].get("default")
    if default is None or isinstance(default, dict | list):
        return "required" if key in table.get("required", ()) else ""
    return f"`{json.dumps(default)}`"


def _preset(table: dict[str, Any]) -> str:
    return ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in flattened(table))
