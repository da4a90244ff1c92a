import re

import pytest

from foldline.server.intercept.routes import ApiBase, bases_for, is_own_proxy, routes_of

ROUTE = ApiBase.of("https://API.example.test/openai/v1/?api-version=1")


@pytest.mark.parametrize(
    ("target", "own"),
    [
        ("/openai/v1/responses?a=%2F/b", "/v1/responses?a=%2F/b"),
        ("/openai/v1/models/org%2Fmodel/", "/v1/models/org%2Fmodel/"),
        ("/openai/v1", "/v1/"),
        ("//OpenAI/./%761\\responses", "/v1/responses"),
        ("/openai%2fv1%2Fresponses", "/v1/responses"),
        ("/other/%2e%2E/openai/v1/responses", "/v1/.."),
        ("/openai/v10/responses", None),
        ("/openai", None),
        ("/other?next=/../openai/v1/responses", None),
        ("*", None),
    ],
)
def test_every_spelling_of_the_base_is_governed(target, own):
    assert ROUTE.own_target(target) == own


@pytest.mark.parametrize(
    ("host", "port", "ours"),
    [
        ("api.example.test", 443, True),
        ("API.Example.test.", 443, True),
        ("api.example.test", 4430, False),
        ("api.example.test.other.test", 443, False),
        ("my-api.example.test", 443, False),
        ("api-example.test", 443, False),
    ],
)
def test_only_the_apis_own_host_is_decrypted(host, port, ours):
    assert ROUTE.is_at(host, port) == bool(re.search(ROUTE.pattern, f"{host}:{port}", re.IGNORECASE)) == ours


def test_the_longest_base_is_tried_first():
    routes = routes_of(["https://a.test", "https://a.test/team/v1?key=1", "https://a.test"])
    assert [str(route.base) for route in routes] == ["https://a.test/team/v1", "https://a.test"]


def test_the_proxy_knows_its_own_address():
    assert is_own_proxy("http://localhost:8485", [8485])
    assert is_own_proxy("127.0.0.1:8485", [8485])
    assert not any(is_own_proxy(other, [8485]) for other in (None, "http://127.0.0.1:3128", "http://a.test:8485", ":x"))


@pytest.mark.parametrize(
    ("upstreams", "anthropic", "hosts"),
    [
        ([], None, ["api.openai.com", "api.anthropic.com"]),
        (["https://a.test/v1"], None, ["a.test"]),
        ([], "https://b.test", ["api.openai.com", "b.test"]),
    ],
)
def test_both_providers_are_covered_unless_others_are_named(upstreams, anthropic, hosts):
    routes = routes_of(bases_for(upstreams, anthropic))
    assert [route.host for route in routes] == hosts
    assert {route.own_target("/v1/messages?beta=true") for route in routes} == {"/v1/messages?beta=true"}
