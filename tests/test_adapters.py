"""Which upstreams `foldline run` finds for each agent, and how it points the agent elsewhere. Nothing connects."""

import json

import pytest

from foldline.errors import ConfigError
from foldline.launch.adapters import adapter_for
from foldline.launch.invocation import Invocation
from foldline.upstream.router import ANTHROPIC, OPENAI

OWN, OTHER, PROXY = "https://own.test/v1", "https://other.test/v1", "http://127.0.0.1:1"
OPENAI_URL, ANTHROPIC_URL = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"
CLAUDE_ENV = {"env": {ANTHROPIC_URL: "https://own.test"}}
CLINE_FILE = ".cline/data/settings/providers.json"
CLINE = {
    "lastUsedProvider": "openai-compatible",
    "providers": {
        "openai-compatible": {"settings": {"baseUrl": OWN, "apiKey": "k"}},
        "anthropic": {"settings": {"apiKey": "k"}},
        "cline": {"settings": {"auth": {"refreshToken": "r"}}},
    },
}


@pytest.fixture
def adapter(tmp_path):
    """`files` are under the home folder, and the command runs in `work` there."""

    def make(command, files=(), upstream=None, anthropic=None, **variables):
        for name, content in dict(files).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        environment = {"HOME": str(tmp_path), "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path / "mini"), **variables}
        return adapter_for(Invocation(command.split(), environment, tmp_path / "work", upstream, anthropic))

    return make


@pytest.fixture
def launch(tmp_path_factory):
    return lambda made: made.pointed_at(dict.fromkeys(made.upstreams(), PROXY), tmp_path_factory.mktemp("scratch"))


@pytest.mark.parametrize(
    ("command", "state", "expected"),
    [
        ("agent", {}, [OPENAI, ANTHROPIC]),
        ("agent", {OPENAI_URL: "", ANTHROPIC_URL: " "}, [OPENAI, ANTHROPIC]),
        ("agent", {OPENAI_URL: OWN, "OPENAI_API_BASE": OTHER}, [OWN, ANTHROPIC]),
        ("agent", {"OPENAI_API_BASE": OWN}, [OWN, ANTHROPIC]),
        ("agent", {ANTHROPIC_URL: "https://own.test/"}, [OPENAI, OWN]),
        ("agent", {"ANTHROPIC_API_BASE": f"{OWN}/messages"}, [OPENAI, ANTHROPIC, OWN]),
        ("agent", {OPENAI_URL: OWN, "upstream": OTHER}, [OTHER, ANTHROPIC]),
        ("agent", {ANTHROPIC_URL: OWN, "upstream": OTHER}, [OTHER, OWN]),
        ("agent", {ANTHROPIC_URL: OWN, "anthropic": "https://other.test"}, [OPENAI, OTHER]),
        ("claude", {OPENAI_URL: OTHER}, [ANTHROPIC]),
        ("claude", {ANTHROPIC_URL: OWN, "upstream": OTHER}, [OTHER]),
        ("claude", {ANTHROPIC_URL: OTHER, "files": {".claude/settings.json": CLAUDE_ENV}}, [OWN]),
        ("claude --setting-sources project", {"files": {".claude/settings.json": CLAUDE_ENV}}, [ANTHROPIC]),
        ("claude --settings=own.json", {"files": {"work/own.json": CLAUDE_ENV}}, [OWN]),
        ("claude", {"anthropic": OTHER, "files": {"work/.claude/settings.json": CLAUDE_ENV}}, [OTHER]),
        (f"aider --openai-api-base {OWN}", {"OPENAI_API_BASE": OTHER}, [OWN, ANTHROPIC]),
        (f"aider --set-env OPENAI_API_BASE={OWN}", {}, [OWN, ANTHROPIC]),
        ("aider", {"files": {".aider.conf.yml": f"# x\nopenai-api-base: '{OWN}' # mine"}}, [OWN, ANTHROPIC]),
        ("aider", {"files": {".aider.conf.yml": f"set-env:\n  - OPENAI_API_BASE={OWN}"}}, [OWN, ANTHROPIC]),
        ("aider", {"OPENAI_API_BASE": OTHER, "files": {"work/.env": f"OPENAI_API_BASE={OWN}\r\n"}}, [OWN, ANTHROPIC]),
        ("aider", {"files": {"work/.env/pyvenv.cfg": "", ".env": f"#OPENAI_API_BASE={OWN}"}}, [OPENAI, ANTHROPIC]),
        ("mini", {"files": {"mini/.env": f"export OPENAI_API_BASE='{OWN}'"}}, [OWN, ANTHROPIC]),
        ("qwen", {"files": {".qwen/.env": f'OPENAI_BASE_URL="{OWN}"'}}, [OWN, ANTHROPIC]),
        ("qwen", {"files": {".qwen/settings.json": {"security": {"auth": {"baseUrl": OWN}}}}}, [OWN, ANTHROPIC]),
        (f"qwen --openai-base-url {OWN}", {OPENAI_URL: OTHER}, [OWN, ANTHROPIC]),
        ("pi", {"files": {".pi/agent/models.json": f'// mine\n{{"providers":{{"openai":{{"baseUrl":"{OWN}"}}}}}}'}},
         [OWN, ANTHROPIC]),
        ("pi", {"files": {".pi/agent/models.json": {"providers": {"openai": {"models": [{"baseUrl": OWN}]}}}}},
         [ANTHROPIC]),
        ("cline", {OPENAI_URL: OTHER, "files": {CLINE_FILE: CLINE}}, [OWN]),
        ("cline -P anthropic", {"upstream": OTHER, "files": {CLINE_FILE: CLINE}}, [OTHER]),
        ("cline -P anthropic", {"files": {CLINE_FILE: CLINE}}, [ANTHROPIC]),
        (f"smolagent --model-type OpenAIModel --api-base {OWN}", {}, [OPENAI, ANTHROPIC, OWN]),
    ],
)  # fmt: skip
def test_a_key_goes_where_the_command_would_have_sent_it(adapter, command, state, expected):
    assert [*adapter(command, **state).upstreams().values()] == expected


@pytest.mark.parametrize(
    ("command", "state", "said"),
    [
        ("agent", {OPENAI_URL: "localhost:9"}, "^OPENAI_BASE_URL must be"),
        ("agent", {ANTHROPIC_URL: "localhost:9"}, "^ANTHROPIC_BASE_URL must be"),
        ("agent", {"anthropic": "https://me:secret@own.test"}, "^--anthropic-upstream must hold no credential"),
        ("claude", {"files": {".claude/settings.json": "{"}}, "cannot read the settings in .*settings.json"),
        ("claude", {"files": {"work/.claude/settings.json": CLAUDE_ENV}}, "pass that URL as --anthropic-upstream"),
        ("qwen", {"files": {"work/.env": f"{OPENAI_URL}={OWN}"}}, "pass that URL as --upstream"),
        ("cline -P cline", {"files": {CLINE_FILE: CLINE}}, "must be one of openai-compatible"),
        ("cline", {}, "`cline auth`"),
        ("cline --data-dir data", {}, "set CLINE_DATA_DIR"),
    ],
)
def test_what_it_cannot_do_safely_is_refused_by_name(adapter, launch, command, state, said):
    with pytest.raises(ConfigError, match=said):
        launch(adapter(command, **state))


def test_each_client_gets_the_spelling_that_it_expects(adapter, launch):
    openai = {OPENAI_URL: f"{PROXY}/v1", "OPENAI_API_BASE": f"{PROXY}/v1"}
    assert launch(adapter("agent")).variables == openai | {ANTHROPIC_URL: PROXY}
    assert launch(adapter("opencode")).variables == openai | {ANTHROPIC_URL: f"{PROXY}/v1"}
    assert launch(adapter("claude -p hi")) == (["claude", "-p", "hi"], {ANTHROPIC_URL: PROXY})
    assert launch(adapter(f"qwen --openai-base-url={OWN} -p")).command == [
        "qwen",
        f"--openai-base-url={PROXY}/v1",
        "-p",
    ]


def test_claudes_own_settings_option_keeps_its_other_values(adapter, launch, tmp_path):
    own = {"model": "opus", "env": {"A": "b", ANTHROPIC_URL: OWN}}
    *command, path, last = launch(adapter("claude --settings own.json -c", {"work/own.json": own})).command
    assert (command, last) == (["claude", "--settings"], "-c")
    assert json.loads((tmp_path / path).read_text()) == {"model": "opus", "env": {"A": "b", ANTHROPIC_URL: PROXY}}
    assert json.loads((tmp_path / "work/own.json").read_text()) == own


def test_cline_gets_a_copy_that_holds_no_other_login(adapter, launch, tmp_path):
    path = launch(adapter("cline", {CLINE_FILE: CLINE})).variables["CLINE_PROVIDER_SETTINGS_PATH"]
    providers = json.loads((tmp_path / path).read_text())["providers"]
    assert providers == {"openai-compatible": {"settings": {"baseUrl": f"{PROXY}/v1", "apiKey": "k"}}}
    assert json.loads((tmp_path / CLINE_FILE).read_text()) == CLINE
