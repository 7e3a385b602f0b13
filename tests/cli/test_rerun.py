import pytest

from tests.support.faultline import answer


@pytest.mark.parametrize("where", ["project", pytest.param("served", marks=pytest.mark.slow)])
def test_a_run_is_retried_once_and_forked_and_show_tells_its_lineage(where, request):
    project, id = request.getfixturevalue(where), "bill"
    assert project.run("run", "Paris", "--role", "clerk", "--id", id, "--limit", "steps_per_run=1").status == 1
    calls = (project.folder / "calls").read_text()

    first = project.run("retry", id, "--json")
    retry = first.json["id"]
    assert (first.status, first.json["output"], f"is {retry}" in first.err) == (0, answer("Paris"), True)
    again = project.run("retry", id)
    assert (again.status, again.out, f"is {retry}, which has ended" in again.err) == (0, answer("Paris") + "\n", True)
    refused = project.run("retry", retry)
    assert (refused.status, "use `fork`" in refused.err) == (2, True)

    refused = project.run("fork", retry, "--step", "0:3")
    assert (refused.status, "fork at 0:2 or" in refused.err) == (2, True)
    forked = project.run("fork", id, "--step", "0:4", "--message", "Rome", "--id", "rome")
    assert (forked.status, forked.out) == (0, answer("Rome") + "\n")
    assert (project.folder / "calls").read_text() == calls

    assert f"retried as run {retry}\nforked at step 0:4 as run rome\n" in project.run("show", id).out
    assert "- fork of run bill at step 0:4" in project.run("show", "rome", "--markdown").out
