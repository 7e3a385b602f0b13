import pytest

from runtime.errors import UsageError
from runtime.tools import import_object


def test_installed_modules_and_dotted_names_are_found():
    assert import_object("os.path:join") is __import__("os").path.join
    assert import_object("pathlib:Path.cwd").__name__ == "cwd"


@pytest.mark.parametrize("spec", ["beside_a:f", "beside_a.py:f", " beside_a : f "])
def test_a_module_beside_the_config_is_found_and_imports_its_neighbours(tmp_path, spec):
    (tmp_path / "beside_a.py").write_text("from beside_b import f")
    (tmp_path / "beside_b.py").write_text("def f(): return 7")
    assert import_object(spec, tmp_path)() == 7


def test_a_function_added_since_the_import_is_said_to_need_a_restart(tmp_path):
    (tmp_path / "growing.py").write_text("def old(): ...\n")
    import_object("growing:old", tmp_path)
    (tmp_path / "growing.py").write_text("def old(): ...\nasync def new(): ...\n")
    with pytest.raises(UsageError, match="imported before it had 'new'; restart"):
        import_object("growing:new", tmp_path)
    with pytest.raises(UsageError, match="did you mean 'old'"):
        import_object("growing:olde", tmp_path)


def test_two_configs_keep_their_own_module_of_one_name(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twin.py").write_text(f"def f(): return {folder!r}")
    assert [import_object("twin:f", [tmp_path / folder])() for folder in "aba"] == ["a", "b", "a"]


def test_a_file_named_like_a_standard_module_is_used_and_shadows_nothing(tmp_path):
    (tmp_path / "calendar.py").write_text("def book(): return 'booked'")
    assert import_object("calendar:book", tmp_path)() == "booked"
    assert __import__("calendar").isleap(2024)


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "lookup", 'not of the form "module:name"'),
        ("", ".near:f", 'not of the form "module:name"'),
        ("", "nowhere.deep:f", "there is no module 'nowhere.deep'; put it in "),
        ("def lookup(): ...", "near:lokup", "did you mean 'lookup'"),
        ("import absent_dependency", "near:f", "failed with ModuleNotFoundError: No module named 'absent_dependency'"),
        ("def f(:", "near:f", r"SyntaxError.*near.py, line 1"),
        ("raise SystemExit(2)", "near:f", "SystemExit: 2"),
    ],
)
def test_a_failed_import_names_its_cause(tmp_path, source, spec, message):
    (tmp_path / "near.py").write_text(source)
    with pytest.raises(UsageError, match=message):
        import_object(spec, tmp_path)
