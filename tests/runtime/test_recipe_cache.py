"""The folder of compiled recipes: what is refused, and how the commands pass it on."""

import os

import pytest

import optimum_gen_hpu
from optimum_gen_hpu import init
from optimum_gen_hpu.cli.main import main
from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.runtime.recipe_cache import VARIABLE

pytestmark = pytest.mark.classes("transformers")

COMMANDS = [
    ["run", "--model_name_or_path", "."],
    ["serve", ".", "--port", "0"],
    ["batch", "file.txt", "-o", "out.jsonl", "--model", "."],
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_one_file(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").write_text("A prompt")


@pytest.mark.parametrize(
    ("folder", "variable", "message"),
    [
        ("a,b", "", "at its comma"),
        ("file.txt", "", "must be a directory"),
        ("", "", "must be the path"),
        (True, "", "must be the path"),
        ("recipes", "other,false,1024", f"contradicts {VARIABLE}=other"),
        ("recipes", ",false,1024", "contradicts"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(monkeypatch, folder, variable, message):
    monkeypatch.setenv(VARIABLE, variable)
    with pytest.raises(ValueError, match=message):
        init(recipe_cache=folder)


def test_it_is_too_late_once_the_bridge_has_loaded(tmp_path):
    with pytest.raises(RuntimeError, match="already loaded"):
        init(recipe_cache=tmp_path / "recipes")
    assert os.environ[VARIABLE] == "" and not (tmp_path / "recipes").exists()


def test_a_folder_that_cannot_be_made_is_named():
    with pytest.raises(ValueError, match=r"cannot create .*file\.txt/recipes"):
        recipe_cache.configure(recipe_cache.checked_folder("file.txt/recipes"))


def test_a_variable_that_agrees_keeps_its_own_limit(monkeypatch):
    monkeypatch.setenv(VARIABLE, "recipes,true,50")
    recipe_cache.configure(recipe_cache.checked_folder("./recipes/"))
    assert os.environ[VARIABLE] == "recipes,true,50"


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_each_command_checks_the_folder_and_starts_the_runtime_with_it(words, tmp_path, monkeypatch, capsys):
    def stop(device, mode, recipe_cache):
        raise RuntimeError(f"started with {recipe_cache}")

    monkeypatch.setitem(vars(optimum_gen_hpu), "init", stop)
    assert main([*words, "--recipe_cache", "recipes"]) == 1
    assert f"started with {tmp_path}/recipes" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*words, "--recipe_cache", "a,b"])
    assert "at its comma" in capsys.readouterr().err
