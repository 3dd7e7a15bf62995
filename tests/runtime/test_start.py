"""`init` decides once per process, so each case runs in a new one."""

import os
import subprocess
import sys

import pytest

from optimum_gen_hpu.runtime.recipe_cache import VARIABLE

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


def run(code, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU")}
    command = [sys.executable, "-c", f"from optimum_gen_hpu import init\n{code}"]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_auto_emulates_with_one_notice_and_then_holds_to_it():
    done = run("print(init(), init('cpu') is init()); init(mode='eager')")
    assert done.stdout == "Runtime(device='cpu', mode='lazy', emulated=True) True\n"
    assert done.stderr.count("emulated on the CPU") == 1
    assert "already loaded in lazy mode" in done.stderr


@pytest.mark.parametrize(
    ("code", "variables", "message"),
    [
        ("init('hpu')", {}, "needs a Gaudi"),
        ("init('gpu')", {}, "`device` must be"),
        ("init(mode='lazy')", {"PT_HPU_LAZY_MODE": "0"}, "contradicts PT_HPU_LAZY_MODE=0"),
    ],
)
def test_impossible_choices_are_named(code, variables, message):
    assert message in run(code, **variables).stderr.splitlines()[-1]


def test_the_public_names_can_be_imported_before_init():
    assert run("from optimum_gen_hpu import *; print(init('cpu').emulated)").stdout == "True\n"


def test_a_broken_install_is_an_error_and_not_a_reason_to_emulate(tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "habana_frameworks" / "__init__.py").write_text("raise OSError('libSynapse.so is missing')")
    last_line = run("init()", PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert "installed but does not work: libSynapse.so is missing" in last_line


def test_the_bridge_finds_the_recipe_cache_set_when_it_loads(tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "habana_frameworks" / "__init__.py").write_text(f"import os; print(os.environ[{VARIABLE!r}])")
    done = run(f"init(recipe_cache='{tmp_path}/new/recipes')", PYTHONPATH=str(tmp_path))
    assert done.stdout == f"{tmp_path}/new/recipes/,false,8192\n"
    assert (tmp_path / "new" / "recipes").is_dir()


def test_the_recipe_cache_may_be_named_again_and_the_emulator_says_that_it_is_unused(tmp_path):
    done = run(f"print(init(recipe_cache='{tmp_path}') is init(recipe_cache='{tmp_path}/.') is init())")
    assert done.stdout == "True\n"
    assert done.stderr.count("the recipe cache stays empty") == 1
