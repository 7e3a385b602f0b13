import codecs
import pickle
import unicodedata

import pytest

from runtime.agents import Role
from runtime.config import Config, ConfigError, check_references, load_config
from runtime.config._toml import MAX_BYTES, state_dir_in

CLEAN = '''\
# Équipe de relecture
[runtime]
state_dir = "state"
drain = "2 min"
model = "main/some-model"

[providers.main]
api = "openai-chat"
base_url = "http://127.0.0.1:8099/v1"
api_key_env = "LLM_KEY"
max_concurrent = 64
requests_per_minute = 3000
tokens_per_minute = 200000
stream_idle = "1.5m"

[limits]
depth = 2
agents_per_run = 100
tokens_per_run = 500000

[roles."rédacteur"]
model = ["main/some-model", "local"]
prompt = """
Trouve les faits.
  Sois bref. """
tools = ["config_tools:lookup", "tickets.*"]
can_delegate = false
delegates = ["critic"]
level = 5
priority = 0

[mcp.tickets]
command = ["python", "-m", "ticket_server"]

[teams.review]
roles = ["rédacteur", "critic"]
policy = "merge"
'''
KEY = "sk-proj-4f9aB27cD81eF03g5H6i7J8k9L"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config_tools.py").write_text("def lookup(city: str) -> str:\n    return city\n\nnumber = 3\n")
    return tmp_path / "beamtree.toml"


@pytest.fixture
def load(file):
    def load(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file)

    return load


@pytest.fixture
def problems(load, file):
    def problems(content):
        with pytest.raises(ConfigError) as refusal:
            load(content)
        assert all(line.startswith(f"{file}: ") and "\n" not in line for line in refusal.value.problems)
        return [line.removeprefix(f"{file}: ") for line in refusal.value.problems]

    return problems


def test_every_key_reaches_the_layer_that_owns_it(load, file):
    config = load(CLEAN)
    assert (config.runtime.state_dir, config.runtime.drain) == (file.parent / "state", 120)
    assert (config.providers["main"].stream_idle, config.limits.depth) == (90, 2)
    assert config.roles["rédacteur"].prompt == "Trouve les faits.\n  Sois bref. "
    assert config.mcp["tickets"].command == ("python", "-m", "ticket_server")
    assert [member.role for member in config.teams["review"].roles] == ["rédacteur", "critic"]
    assert (config.folder, config.http.enabled, config.cluster) == (file.parent, False, None)
    assert state_dir_in(file) == config.runtime.state_dir


def test_an_http_section_turns_http_on(load):
    assert load("[http]\nport = 0").http.enabled
    assert not load("[http]\nenabled = false").http.enabled


def test_paths_are_relative_to_the_file(load, file):
    config = load('[mcp.a]\ncommand = "a"\ncwd = "sub"\n[providers.p.local]\nweights = "./w.gguf"\ncache_dir = "c"')
    local = config.providers["p"].local
    assert (config.mcp["a"].cwd, local.weights_path, local.cache_dir) == tuple(
        file.parent / name for name in ("sub", "w.gguf", "c")
    )


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        unicodedata.normalize("NFD", CLEAN).encode(),
        CLEAN.encode().replace("É".encode(), "É".encode("cp1252")),
        CLEAN.replace('"state"', '" state "').replace("some-model", "some-model ").replace('"critic', '" critic'),
        "\n\n" + CLEAN.replace("\n[", "\n\n  [").replace(" = ", "\t=  "),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[roles.a]\nprompt = "café"'.encode("cp1252"), "roles.a.prompt: it is not UTF-8"),
        ('[roles."café"]'.encode("cp1252"), "roles: a name here is not UTF-8"),
        ('[runtime]\nstate_dir = "C:\\Users\\me"', "a backslash starts an escape"),
        ('[runtime]\nstate_dir = "data\\new"', "runtime.state_dir: it has a backslash"),
        ("[runtime]\nstate_dir = 'data\\state'", "runtime.state_dir: it has a backslash"),
        ('[runtime]\nstate_dir = "C:/state"', "drive letter"),
        ('[mcp.a]\ncommand = ["venv\\bin\\tool"]', "mcp.a.command[0]: a backslash in it was read as an escape"),
        ("[runtime]\ndrain = \u201c20s\u201d", "curly quotes"),
        ("[runtime]\ndrain\xa0= 5", "non-breaking"),
        ("[runtime]\ndrain = 20s", 'in quotes, such as "20s"'),
        ("[runtime]\ndrain = 1,5", "decimal point"),
        ("[roles.a]\ncan_delegate = True", "lower case"),
        ("[limits]\ndepth = 1\ndepth = 2", "only once"),
        ("[Runtime]\ndrain = 5", "Runtime: unknown section; did you mean 'runtime'?"),
        ("[limits]\nDepth = 1", "limits.Depth: unknown key; did you mean 'depth'?"),
        ("[roles.Critic]\nlevel = 1", "differs from 'critic' only in case"),
        ('[providers.a]\napi = "Anthropic"', "did you mean 'anthropic'?"),
        ('state_dir = "x"', "it belongs under [runtime]"),
        ('path = "x"', "path: unknown section"),
        ('[limits]\ndepth = "deep"', "limits.depth: it must be a whole number"),
        ("[limits]\ndepth = true", "limits.depth: it must be a whole number"),
        ("[limits]\ndepth = -1", "limits.depth: it must be greater than or equal to 0"),
        ("roles = 3", "roles: it must be a [section]"),
        ("[roles._mine]", "cannot name a role"),
        ('[providers."a/b"]', "cannot name a provider"),
        ("[teams.t]", "teams.t: roles is missing"),
        ('[teams.t]\nroles = [{role = "critic", promt = "x"}]', "roles[0].promt: unknown key; did you mean 'prompt'?"),
        ("[providers.a.models.api]\ninput_prise = 1", "did you mean 'input_price'?"),
        ('[roles.a]\ntools = ["config_tools:number"]', "is not a function"),
        ("[roles.a]\ntools = [3]", "roles.a.tools[0]: it must be text"),
        ('[roles.a]\ntools = ["lookup"]', 'neither "module:function" nor'),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("a" + ".a" * 900 + " = 1", "a: unknown section", id="dotted"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than a config may be", id="large"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(problems, content, cause):
    (problem,) = problems(content)
    assert cause in problem


def test_every_problem_is_reported_at_once_and_none_twice(problems):
    assert sorted(
        problems("""
            [runtime]
            drain = "soon"
            model = "mian/x"
            [providers.main]
            max_concurent = 1
            [mcp.tickets]
            [roles.lead]
            level = -1
            model = "main/x"
            delegates = ["critik", "helper"]
            tools = ["config_tools:lookpu", "tickets.*", "tikets.find"]
            [roles.helper]
            [teams.review]
            roles = ["lead", "writter"]
            synthesizer = "synthesiser"
            polcy = "merge"
        """)
    ) == [
        "mcp.tickets: an MCP server needs either `command` or `url`, and not both",
        "providers.main.max_concurent: unknown key; did you mean 'max_concurrent'?",
        "roles.lead.delegates: there is no role 'critik'; did you mean 'critic'?",
        "roles.lead.level: it must be greater than or equal to 0",
        "roles.lead.tools: 'config_tools:lookpu': config_tools has no 'lookpu'; did you mean 'lookup'?",
        """roles.lead.tools: tool 'tikets.find' is neither "module:function" nor "server.tool": """
        "MCP server 'tikets' is unknown; did you mean 'tickets'?",
        """runtime.drain: 'soon' is not a duration; write seconds, or a number and a unit, such as "30s" or "1.5m\"""",
        """runtime.model: 'mian/x' is not "provider/model" with a known provider; did you mean 'main'?""",
        "teams.review.polcy: unknown key; did you mean 'policy'?",
        "teams.review.roles: there is no role 'writter'; did you mean 'writer'?",
        "teams.review.synthesizer: there is no role 'synthesiser'; did you mean 'synthesizer'?",
    ]


@pytest.mark.parametrize(
    "line",
    [
        'api_key = "{key}"',
        'api_key_env = "{key}"',
        'api_key_env = "gsk_{bare}"',
        "api_key_env = {key}",
        'api = "{key}"',
        'base_url = "{key}"',
        'stream_idle = "{key}"',
        'stream_idle = "{bare}"',
        'stream_idle = "https://me:{bare}@example.com"',
        "{key} = 1",
        '[runtime]\nmodel = "{key}"',
    ],
)
def test_a_key_pasted_into_the_file_is_never_echoed(problems, line):
    bare = KEY.rpartition("-")[2]
    (problem,) = problems("[providers.main]\n" + line.format(key=KEY, bare=bare))
    assert bare[:8] not in problem
    assert bare[-8:] not in problem


def test_a_missing_file_names_the_command_that_writes_one(file):
    with pytest.raises(ConfigError, match="beamtree init") as refusal:
        load_config(file)
    assert pickle.loads(pickle.dumps(refusal.value)).problems == refusal.value.problems


def test_a_config_made_in_code_gets_the_same_checks():
    with pytest.raises(ConfigError, match=r"roles\.lead\.delegates: there is no role 'critik'"):
        check_references(Config(roles={"lead": Role(delegates=["critik"])}))


@pytest.mark.parametrize(
    "content",
    ['[Runtime]\nstate_dir = "x"', '[runtime]\nState-Dir = "x"', 'state_dir = "x"', "[runtime]\nstate_dir = 1"],
)
def test_a_doubtful_state_dir_never_leads_to_another_folder(file, content):
    file.write_text(content)
    with pytest.raises(ValueError, match="state_dir"):
        state_dir_in(file)
