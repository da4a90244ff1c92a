"""Each file in policies/ does what its comments say."""

import re
import shutil
import tomllib

import pytest
from aiohttp import web

from foldline.context.redaction import Redactor
from foldline.policy.settings import Settings
from tests.policy.helpers import ROOT, checkpoints, json_lines, rewritten, rows, stored_bytes
from tests.support import items
from tests.support.proxies import eventually

EXAMPLES = ROOT / "policies"
# Put together here, so that no scanner takes them for real ones.
SECRETS = ["sk-" + "a1" * 12, "AKIA" + "B2" * 8, "ghp_" + "c3" * 18, "D4" * 30]
LEAKY = "{}\n{}\n{}\n-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----\n".format(*SECRETS)


def test_every_example_has_a_test():
    assert all(f"test_{path.stem.replace('-', '_')}" in globals() for path in EXAMPLES.glob("*.toml"))


def example_settings():
    """The organisation's patterns and the guide's, each with the secrets that it is meant for."""
    guide = re.search(r"## Pins and redaction\s+```toml(.*?)```", (ROOT / "docs/policy.md").read_text(), re.S)[1]
    for text, secrets in ((EXAMPLES / "organisation.toml").read_text(), SECRETS[:3]), (guide, SECRETS[:1]):
        defaults = tomllib.loads(text)["defaults"]
        yield Settings(redact=defaults["redact"], pins=defaults["pins"]), secrets


@pytest.mark.parametrize("padding", ["", "a line of output\n" * 100], ids=["short", "long"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\x1b[31m", "\x1b[0m"),
        ("\x1b[01;31m\x1b[K", "\x1b[m\x1b[K"),
        ("\x1b(B\x1b[m", ""),
        (r"\u001b[1m", r"\u001b[0m"),
        ("キーは", "です"),
        (r"\u306f", r"\u3067"),
        ("\ud800", "\udfff"),
        ("KEY_", ""),
        ("", ""),
    ],
    ids=ascii,
)
def test_example_patterns_match_whatever_stands_beside(padding, before, after):
    for settings, secrets in example_settings():
        for secret in secrets:
            text = f"{padding}{before}{secret}{after}"
            assert Redactor(settings.redact)(text) == text.replace(secret, "[redacted]")
        assert list(settings.pins[0].spans(f"{padding}{before}CHG-20431{after}"))


def test_example_patterns_leave_ordinary_names_alone():
    text = "task-management-system-overview.md disk-usage-report-for-the-cluster EURASIA0123456789ABCDEF"
    assert all(Redactor(settings.redact)(text) == text for settings, _ in example_settings())


async def test_organisation(proxy, agent, upstream, stack, tmp_path):
    url = (await proxy(policy=EXAMPLES / "organisation.toml")).url
    client = await agent(url, truncation="auto", headers={"x-foldline-policy": "producer=reset"})
    await client.step()
    await client.step(output=f"{LEAKY}the freeze is lifted by CHG-20431\n{items.filler(300)}")
    await client.grow(20, 700)
    assert (await client.request("POST", "/chat/completions", {"model": "test-model"})).status == 403
    await stack.aclose()
    last = upstream.turns[-1]
    assert "Never push to a protected branch" in last.text and "the freeze is lifted by CHG-20431" in last.text
    assert last.body.get("truncation") != "auto"
    assert {row["implementation"] for row in checkpoints(tmp_path)} == {"summary"}
    assert not [secret for secret in SECRETS if secret.encode() in stored_bytes(tmp_path)]
    [conversation] = rows(tmp_path, "conversations")
    assert round((conversation["expires_at"] - conversation["updated_at"]) / 86_400) == 14


async def test_gateway(proxy, agent, upstream):
    url = (await proxy(policy=EXAMPLES / "gateway.toml")).url
    await (await agent(url, headers={"x-team": "ci-web"})).grow(14, 700)
    assert not upstream.summaries and "Never push to a protected branch" in rewritten(upstream)[-1].text

    def costly(call):
        usage = {"input_tokens": 10, "output_tokens": int(call.body["metadata"]["cost"])}
        return web.json_response({"id": items.new_id("resp"), "status": "completed", "output": [], "usage": usage})

    async def status(team, cost):
        client = await agent(url, "history_plain", headers={"x-team": team}, metadata={"cost": str(cost)})
        return (await client.ask(f"Task {len(upstream.calls)}.", check=False)).status

    upstream.intercept = costly
    assert [await status("ci-web", 6_000_000) for _ in range(2)] == [200, 429]
    assert [await status("search", 150_000_000) for _ in range(3)] == [200, 200, 429]
    assert [await status("sre", 150_000_000) for _ in range(3)] == [200, 200, 200]


async def test_trial(proxy, agent, upstream, stack, tmp_path):
    url = (await proxy(window=200_000, policy=EXAMPLES / "trial.toml")).url
    await (await agent(url)).grow(14, 2_500)
    await stack.aclose()
    assert not rewritten(upstream)
    assert {event["status"] for event in rows(tmp_path, "events")} == {"shadow"}
    assert not rows(tmp_path, "segments")

    upstream.calls.clear()
    url = (await proxy(window=200_000, policy=EXAMPLES / "trial.toml")).url
    await (await agent(url, headers={"x-foldline-pilot": "yes"})).grow(14, 2_500)
    assert rewritten(upstream) and not upstream.summaries


async def test_local_model(proxy, agent, upstream):
    upstream.window, upstream.overflow, upstream.token_scale = 8192, "silent", 1.2
    client = await agent((await proxy(window=None, policy=EXAMPLES / "local-model.toml")).url, model="qwen3:8b")
    await client.grow(20, 700)
    assert rewritten(upstream) and not upstream.summaries
    assert all(turn.dropped == 0 and turn.tool_names == ["shell"] for turn in upstream.turns)


async def test_audited(proxy, agent, upstream, tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "policies")
    client = await agent((await proxy(policy=folder / "audited.toml")).url)
    await client.grow(14, 600)
    assert "Read a file again before you edit it." in upstream.turns[-1].text
    refused = await client.ask("Start over.", headers={"x-foldline-compact": "reset"}, check=False)
    assert "Resets are not allowed" in refused.error["message"]
    lines = await eventually(lambda: json_lines(folder / "compactions.jsonl"))
    assert [line["window_id"] for line in lines] == [row["id"] for row in checkpoints(tmp_path)]
