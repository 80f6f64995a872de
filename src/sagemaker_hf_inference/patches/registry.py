"""The list of our patches, and the code that applies them.

A patch is a function with a decorator, which names its targets as "module:Class.attribute". The first line of its
docstring is its reason. It is applied when its module is imported, so a script that never uses a library does not pay
for the import.
"""

import functools
import importlib.metadata
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ClassMethodDescriptorType, ModuleType
from typing import Any, Literal, TypedDict, TypeVar, cast

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from typing_extensions import Unpack

from sagemaker_hf_inference.core.errors import StartupError

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Replacement = Callable[..., Any]  # takes the original, and then the original's arguments


class Scope(Enum):
    """Which workers get a patch."""

    ALWAYS = auto()
    SCRIPT = auto()
    GPU = auto()
    ON_DEMAND = auto()  # none, until its function is given to `install`


class Options(TypedDict, total=False):
    guard: bool
    releases: str
    scope: Scope


@dataclass(eq=False)
class Patch:
    """One change to one target."""

    target: str
    function: Callable[..., Any]
    change: Callable[[Any, str], None] | None  # takes the target's owner and its name there
    guard: bool = False  # the server must not run without it
    releases: str = ""  # of its library, such as ">=4.34,<5"; by default all
    scope: Scope = Scope.ALWAYS
    state: Literal["not needed", "not imported", "applied", "other release", "failed"] = "not needed"
    error: str = ""

    @property
    def reason(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def path(self) -> list[str]:
        return self.target.partition(":")[2].split(".")

    @property
    def library(self) -> str:
        """The package that has the version. Each of optimum's is released on its own."""
        return ".".join(self.module.split(".")[: 2 if self.module.startswith("optimum.") else 1])

    def apply(self, module: ModuleType) -> None:
        """Change the target. A guard that fails raises, so that its module is never imported unguarded."""
        if not self._is_for_installed_release():
            return
        try:
            assert self.change
            self.change(functools.reduce(getattr, self.path[:-1], module), self.path[-1])
            self.state = "applied"
        except Exception as error:
            self._fail(f"{type(error).__name__}: {error}")

    def look_ahead(self) -> None:
        """Fail now if a module that has not been imported is gone, or no longer defines the target."""
        if self.module == self.library or not _find(self.library) or not self._is_for_installed_release():
            return
        if (spec := _find(self.module)) is None:
            self._fail(f"there is no module {self.module}")
        elif self.guard and (source := cast(Any, spec.loader).get_source(spec.name)):
            name = self.path[0]
            if not re.search(rf"^ *(class|def) {name}\b", source, re.MULTILINE):  # it may only import it from elsewhere
                self._fail(f"{self.module} does not define {name}")

    def refusal(self) -> StartupError:
        return StartupError(
            f"The guard on {self.target} cannot be applied to {self.library} {_release_of(self.library)} "
            f"({self.error}). {self.reason} The server does not run without it. Pin another release of "
            f"{self.library} in code/requirements.txt, or upgrade sagemaker-hf-inference."
        )

    def _is_for_installed_release(self) -> bool:
        if self.releases and (release := _release_of(self.library)) and release not in SpecifierSet(self.releases):
            self.state = "other release"
            return False
        return True

    def _fail(self, error: str) -> None:
        self.state, self.error = "failed", error
        if self.guard:
            raise self.refusal()
        logger.warning("The patch of %s cannot be applied (%s), so this is lost: %s", self.target, error, self.reason)


PATCHES: list[Patch] = []
_modules: set[str] = set()  # those whose patches are installed


def wraps(*targets: str, **options: Unpack[Options]) -> Callable[[Function], Function]:
    """Declare a replacement for functions or methods. It is called with the original, and then its arguments."""
    return _declare(targets, lambda function, owner, name: wrap(owner, name, function), options)


def edits(*targets: str, **options: Unpack[Options]) -> Callable[[Function], Function]:
    """Declare a function that is given each target once, to change it. A target may be a whole module."""
    return _declare(targets, lambda function, owner, name: function(getattr(owner, name) if name else owner), options)


def listed(target: str) -> Callable[[Function], Function]:
    """List a function that our own code calls to change one object, such as a script's model, or for a moment."""

    def decorate(function: Function) -> Function:
        PATCHES.append(patch := Patch(target, function, None, scope=Scope.ON_DEMAND))

        @functools.wraps(function)
        def noted(*arguments: Any, **keywords: Any) -> Any:
            patch.state = "applied"
            return function(*arguments, **keywords)

        return cast(Function, noted)

    return decorate


def _declare(targets: Sequence[str], change: Callable[..., None], options: Options) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        PATCHES.extend(Patch(target, function, functools.partial(change, function), **options) for target in targets)
        return function

    return decorate


def install(*wanted: Scope | Callable[..., Any]) -> None:
    """Apply the patches of these scopes or functions, now or at their import, and only once in a process."""
    if _Finder not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for patch in _guards_last():
        if patch.change and patch.state == "not needed" and (patch.scope in wanted or patch.function in wanted):
            patch.state = "not imported"
            _modules.add(patch.module)
            if module := sys.modules.get(patch.module):
                patch.apply(module)


def require_guards() -> None:
    """Stop start-up if a guard has failed, even where a script caught that, or is going to fail at a later import."""
    for patch in PATCHES:
        if patch.state == "not imported" and patch.module in sys.modules:  # by another library's import hook
            patch.apply(sys.modules[patch.module])
        elif patch.state == "not imported":
            patch.look_ahead()
        elif patch.state == "failed" and patch.guard:
            raise patch.refusal()


def wrap(owner: Any, name: str, replacement: Replacement) -> None:
    """Put `replacement` around a module's function, or a class's method or class method."""
    found = inspect.getattr_static(owner, name)
    is_class_method = isinstance(found, classmethod | ClassMethodDescriptorType)
    original = getattr(found, "__func__", found)
    if name not in vars(owner):

        @functools.wraps(original)
        def original(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            # An inherited one is looked up at each call, as torch's tracers replace `Module.__call__` while they work.
            return getattr(super(owner, self), name)(*arguments, **keywords)

    @functools.wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, classmethod(patched) if is_class_method else patched)


def for_each_subclass(base: type, change: Callable[[Any], None]) -> None:
    """Change every subclass once, also those that are defined later, as by a script or a model's own code."""

    def on_subclass(initialize: Callable[..., None], cls: type, /, **keywords: Any) -> None:
        initialize(cls, **keywords)
        change(cls)

    wrap(base, "__init_subclass__", on_subclass)
    for cls in sorted(_subclasses(base), key=lambda one: len(one.__mro__)):
        change(cls)


def wrap_overrides(base: type, name: str, replacement: Replacement) -> None:
    """Wrap each method of this name that a subclass of `base` defines or inherits, unless it has a patch already."""

    def wrap_if_own(cls: Any) -> None:
        method = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(method) and method.__globals__ is not globals():  # else it has been wrapped
            wrap(cls, name, replacement)

    for_each_subclass(base, wrap_if_own)


def calls_namesake(method: Callable[..., Any]) -> bool:
    """Whether a method calls another of its own name, as in `super().generate` or `self.decoder.generate`."""
    code = inspect.unwrap(method).__code__
    return code.co_name in code.co_names


def by_name(method: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A method's arguments after `self`, each under its name, however it was passed."""
    return dict(zip(parameters_of(method), arguments, strict=False)) | keywords


@functools.cache
def parameters_of(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


class _Finder(MetaPathFinder):
    """Applies a module's patches as soon as its own code has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _modules:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in _guards_last():
                if patch.change and patch.module == module.__name__ and patch.state != "not needed":
                    patch.apply(module)

        loader.exec_module = execute_and_patch
        return spec


def _guards_last() -> list[Patch]:
    """The order of applying. The last wrapper is the outermost, so a call meets the guards first."""
    return sorted(PATCHES, key=lambda patch: patch.guard)


def _find(name: str) -> ModuleSpec | None:
    """A module's spec, without importing its parents as `importlib.util.find_spec` would."""
    parent, _, child = name.rpartition(".")
    if not parent:
        return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(child, list(map(str, folders))) if folders else None  # transformers lists a Path


def _release_of(library: str) -> str | None:
    """Such as "5.0.0", also for a candidate or a local build of that release."""
    version = getattr(sys.modules.get(library), "__version__", None) or _installed_version(library, *sys.path)
    return version and Version(version).base_version


@functools.cache
def _installed_version(library: str, *folders: str) -> str | None:
    found = importlib.metadata.distributions(name=library, path=list(folders))
    return next((one.version for one in found), None)


def _subclasses(cls: Any) -> set[type]:
    return {one for child in cls.__subclasses__() for one in (child, *_subclasses(child))}
