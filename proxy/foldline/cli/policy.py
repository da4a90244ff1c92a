"""`foldline policy`. Each command imports what it needs, so that `--help` stays quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from foldline.cli.options import JsonOption

app = typer.Typer(help="Check and understand policies.", no_args_is_help=True)

PolicyName = Annotated[str, typer.Argument(metavar="POLICY", help="A policy file, or a preset's name.")]


@app.command()
def check(
    policy: PolicyName,
    hooks: Annotated[bool, typer.Option(help="Require the hooks' programs and signing keys on this machine.")] = True,
) -> None:
    """Load a policy as the proxy would, and say what is wrong with it."""
    from foldline.policy import load_policy

    loaded = load_policy(policy, check_hooks=hooks)
    rules = len(loaded.document.rules)
    typer.echo(f"{loaded.label} is valid, with {rules} {'rule' if rules == 1 else 'rules'}.")


@app.command()
def explain(
    policy: PolicyName,
    model: Annotated[str | None, typer.Option(help="The request's model.")] = None,
    account: Annotated[str, typer.Option(help="The account's name or id.")] = "",
    client: Annotated[str | None, typer.Option(help="The client's User-Agent.")] = None,
    header: Annotated[list[str] | None, typer.Option("--header", "-H", help="'Name: value'. Repeat for more.")] = None,
    request: Annotated[Path | None, typer.Option(help="A request body in JSON, to take the model from.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show which rule a request would get, why not the others, and the settings that result."""
    from foldline.policy import load_policy
    from foldline.policy.explanation import as_text, describe

    loaded = load_policy(policy, check_hooks=False)
    headers = _headers(header or [])
    if client is not None:
        headers["user-agent"] = client
    facts = describe(loaded, model or (_model_of(request) if request else ""), account, headers)
    typer.echo(json.dumps(facts, indent=2) if as_json else as_text(facts))


@app.command()
def schema(markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference page.")] = False) -> None:
    """Print the JSON Schema of a policy file, for editors."""
    from foldline.policy import reference

    typer.echo(reference.markdown() if markdown else json.dumps(reference.schema(), indent=2))


def _headers(lines: list[str]) -> dict[str, str]:
    parts = [line.partition(":") for line in lines]
    if not all(name.strip() and colon for name, colon, _ in parts):
        raise typer.BadParameter("write it as 'Name: value'", param_hint="--header")
    return {name.strip().lower(): value.strip() for name, _, value in parts}


def _model_of(request: Path) -> str:
    from foldline.codec.jsonio import as_object, as_text
    from foldline.errors import ConfigError

    try:
        model = as_text(as_object(json.loads(request.read_bytes())).get("model"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{request}: not a readable JSON request body: {error}") from None
    if not model:
        raise ConfigError(f"{request}: the request names no model")
    return model
