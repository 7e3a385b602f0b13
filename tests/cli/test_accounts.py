import json

from tests.cli.conftest import ROLES

KEYS = """
[providers.main.account_keys_env]
acme = "ACME_KEY"
beta = "BETA_KEY"
[schedules.nightly]
cron = "0 2 * * *"
task = "Go."
account = "acme"
limits = {cost_per_day = 5}
"""


def test_run_and_batch_spend_from_an_account_and_spending_lists_it(project, service, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "secret-a")
    monkeypatch.setenv("BETA_KEY", "secret-b")
    project.configure(service, ROLES + KEYS)
    options = ("--role", "writer", "--account", "acme", "--limit", "steps_per_day=1", "--limit", "time_per_run=5m")
    assert project.run("run", "Hello", *options).status == 0
    lines = [{"task": "a"}, {"task": "a", "account": "beta"}, {"task": "b", "account": "c"}]
    lines.append({"task": "b", "account": "beta", "limits": {"steps": 1}})
    file = project.write("tasks.jsonl", "\n".join(map(json.dumps, lines)))
    kinds = [each["error"] and each["error"]["kind"] for each in project.run("batch", file, *options).json_lines]
    assert kinds == ["budget_exceeded", None, "missing_key", "bad_request"]

    rows = project.run("spending", "--json").json["spending"]
    assert sorted((each["account"], each["steps"]) for each in rows if each["cost"]) == [("acme", 1), ("beta", 1)]
    assert project.run("spending", "--account", "beta").out.split()[7:9] == ["beta", "1"]
    assert "spent nothing" in project.run("spending", "--account", "beta", "--until", "2001-01-01").err


def test_a_bad_limit_is_bad_usage(project, service):
    for limit, words in (("steps_per_run", "a key and a value"), ("steps_per_run=many", "valid integer")):
        finished = project.run("run", "Hello", "--role", "echo", "--limit", limit)
        assert (finished.status, words in finished.err) == (2, True)
    project.configure(service, KEYS.replace('account = "acme"', ""))
    assert "cost_per_day counts against its account" in project.run("check").err
