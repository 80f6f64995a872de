"""The registry applies each patch once, to the releases that it is for, and is loud when it cannot."""

import importlib
import sys
import textwrap
from importlib.util import find_spec

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.patches import registry, worker  # noqa: F401
from sagemaker_hf_inference.patches.registry import Scope
from tests.support import models

pytestmark = pytest.mark.both_transformers

SOURCE = """
    class Base:
        def greet(self, name): return f"hello {name}"
        @classmethod
        def make(cls): return cls.__name__
    class Early(Base):
        def greet(self, name): return "early"
"""
NEEDS = {"tf_": "tensorflow", "mistral": "mistral_common"}  # what some modules of transformers import
SCRIPT = "def load_fn(folder): pass\ndef predict_fn(data, model): return 1\n"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes release 2.1 of a library whose module `parts` has this source. Patches declared meanwhile are dropped."""
    monkeypatch.setattr(registry, "PATCHES", list(registry.PATCHES))
    monkeypatch.syspath_prepend(tmp_path / "site")

    def write(source=SOURCE, module="parts"):
        (tmp_path / "site/somelib").mkdir(parents=True)
        (tmp_path / "site/somelib/__init__.py").write_text('__version__ = "2.1.0rc1"')
        (tmp_path / f"site/somelib/{module}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("somelib")]:
        del sys.modules[name]


def shout(original, *arguments):
    """Makes it loud."""
    return original(*arguments).upper() + "!"


def declare(target="Base.greet", **options):
    registry.wraps(f"somelib.parts:{target}", **options)(shout)
    return registry.PATCHES[-1]


def parts():
    return importlib.import_module("somelib.parts")


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_patch_is_applied_once_and_imports_nothing(library, is_imported_first):
    library()
    patch, _ = declare(), declare("Base.make")
    if is_imported_first:
        parts()
    registry.install(shout)
    registry.install(shout)
    registry.require_guards()
    assert ("somelib" in sys.modules) == is_imported_first
    assert (parts().Base().greet("you"), parts().Early.make()) == ("HELLO YOU!", "EARLY!")
    assert (patch.state, patch.reason) == ("applied", "Makes it loud.")


@pytest.mark.parametrize(
    ("options", "state"),
    [({"releases": ">=2.1"}, "applied"), ({"releases": "<2.1"}, "other release"), ({"scope": Scope.GPU}, "not needed")],
)
def test_a_patch_is_only_for_its_releases_and_its_scope(library, options, state):
    library()
    patch = declare(**options)
    registry.install(Scope.ALWAYS)
    assert (parts().Base().greet("you") == "HELLO YOU!", patch.state) == (state == "applied", state)


def test_a_call_meets_a_guard_before_any_other_patch(library):
    library()
    registry.wraps("somelib.parts:Base.greet", guard=True)(lambda original, *arguments: original(*arguments) + " guard")
    declare()
    registry.install(Scope.ALWAYS)
    assert parts().Base().greet("you") == "HELLO YOU! guard"


def test_overrides_are_wrapped_whenever_and_wherever_they_are_defined(library):
    library()
    registry.wrap_overrides(parts().Base, "greet", shout)

    class Mixin:
        def greet(self, name):
            return "mixin"

    class Late(Mixin, parts().Base):
        pass

    class Heir(Late):
        pass

    assert [one().greet("you") for one in (parts().Early, Late, Heir, Mixin)] == ["EARLY!", "MIXIN!", "MIXIN!", "mixin"]


BREAKAGES = {
    "the method is gone": {"source": "class Base: pass"},
    "the module has moved": {"module": "elsewhere"},
    "the module only passes the class on": {"source": "from collections import Counter as Base"},
}


@pytest.mark.parametrize("breakage", BREAKAGES)
@pytest.mark.parametrize(
    "importing", ["import somelib.parts", "try: import somelib.parts\nexcept Exception: pass"], ids=["bare", "caught"]
)
def test_a_guard_without_its_target_stops_start_up(library, load, tmp_path, breakage, importing):
    library(**BREAKAGES[breakage])
    declare(guard=True)
    with pytest.raises(StartupError, match=r"guard on somelib.parts:Base.greet .* somelib 2.1.0 .* Makes it loud"):
        load(models.with_script(tmp_path / "model", f"{importing}\n{SCRIPT}"))


@pytest.mark.parametrize("breakage", list(BREAKAGES)[1:])
def test_also_if_nothing_has_imported_the_library_yet(library, load, tmp_path, breakage):
    library(**BREAKAGES[breakage])
    declare(guard=True)
    with pytest.raises(StartupError, match=r"guard on somelib.parts"):
        load(models.with_script(tmp_path / "model", SCRIPT))


def test_a_module_never_imports_without_its_guard(library):
    library("class Base: pass")
    declare(guard=True)
    registry.install(shout)
    for _ in range(2):
        with pytest.raises(StartupError):
            parts()


@pytest.mark.parametrize("breakage", list(BREAKAGES)[:2])
def test_any_other_patch_logs_what_is_lost(library, load, tmp_path, caplog, breakage):
    library(**BREAKAGES[breakage])
    patch = declare()
    script = f"try: import somelib.parts\nexcept ImportError: pass\n{SCRIPT}"
    assert load(models.with_script(tmp_path / "model", script)).send({}).status == 200
    assert (patch.state, caplog.text.count("this is lost: Makes it loud.")) == ("failed", 1)


def test_every_patch_fits_the_installed_libraries():
    """Run it with -s to see the registry."""
    registry.install(Scope.ALWAYS, Scope.SCRIPT)
    registry.require_guards()
    for patch in registry.PATCHES:
        others = (library for word, library in NEEDS.items() if word in patch.module)
        needs = next(others, patch.module.partition(".")[0])
        if patch.state == "not imported" and find_spec(needs):
            importlib.import_module(patch.module)
            assert patch.state != "not imported"
        print(patch.target, patch.releases, "guard" * patch.guard, patch.state, patch.reason, sep=" | ")
    assert [(patch.target, patch.error) for patch in registry.PATCHES if patch.state == "failed"] == []
    assert [patch.target for patch in registry.PATCHES if not patch.reason.endswith(".")] == []
