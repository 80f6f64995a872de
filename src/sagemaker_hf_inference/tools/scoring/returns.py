"""The columns that predictions go in, where those must be known before there is any prediction."""

import ast
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from sagemaker_hf_inference.codecs.csv_writer import VALUE_COLUMN
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.schemas import FLOAT32, Kind
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.workers.sizing import task_of

ERROR = "error"
JSON = "json"  # a kind: any answer, as JSON text
_NAMED: dict[str, Kind] = {"str": str, "int": int, "float": float, "bool": bool, FLOAT32: FLOAT32, JSON: JSON}
_FORMS = (
    'str, int, float, bool, "float32", "json", a list[...] of one, or a dict such as {"label": str, "score": float}'
)


class Returns:
    """A dict's fields each get a column. Any other answer goes in one."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind = _checked(kind)
        self._fields = kind if isinstance(kind, dict) else {VALUE_COLUMN: kind}
        if ERROR in self._fields:
            raise StartupError(f'The column "{ERROR}" is for the rows that fail. Raise an exception in its place.')
        self.kinds: dict[str, Kind] = self._fields | {ERROR: str}

    @classmethod
    def parse(cls, text: str) -> "Returns":
        """From a kind as Python would write it."""
        try:
            return cls(_kind_in(ast.parse(text.strip(), mode="eval").body))
        except SyntaxError:
            raise StartupError(f"--returns is {text!r}, but must be {_FORMS}.") from None

    @classmethod
    def of_task(cls, model: LocalModel, settings: Settings) -> "Returns | None":
        """Those of the model's task, unless a script may change its answers. This loads nothing."""
        task = None if model.script else task_of(model, settings)
        kind = task and task.rows and task.rows(settings.parameters or {}, Path(model.folder))
        return cls(kind) if kind else None

    def fitted(self, outcome: Outcome) -> Outcome:
        """The outcome with a value for each column, or an error if its answer has another form."""
        if outcome.is_error:
            return outcome
        try:
            value = _fit(outcome.value, self._kind)
        except _MisfitError as error:
            advice = 'Name its form in --returns, or in a Scorer\'s `returns`; "json" takes any.'
            return Outcome(400, f"The answer does not fit the columns, as {error}. {advice}", False)
        return outcome._replace(value=value if isinstance(self._kind, dict) else {VALUE_COLUMN: value})

    def cells_of(self, fitted: Outcome) -> Mapping[str, Any]:
        return {ERROR: _text(fitted.value)} if fitted.is_error else fitted.value

    def __repr__(self) -> str:
        return f"Returns({self._kind!r})"


def arrow_type(kind: Kind) -> Any:
    import pyarrow

    if isinstance(kind, dict):
        return pyarrow.struct({name: arrow_type(one) for name, one in kind.items()})
    if isinstance(kind, list):
        return pyarrow.list_(arrow_type(kind[0]))
    names = {str: "string", JSON: "string", int: "int64", float: "float64", bool: "bool", FLOAT32: FLOAT32}
    return pyarrow.type_for_alias(names[kind])


class _MisfitError(Exception):
    pass


def _fit(value: Any, kind: Kind) -> Any:
    """A pipeline wraps one input's answer in lists, or not, so as many are put on or taken off as the kind has."""
    if kind == JSON:
        return json.dumps(value, separators=(",", ":"))
    if value is None:
        return None
    while isinstance(value, list) and len(value) == 1 and kind is not str and _depth(value) > _depth(kind):
        (value,) = value
    if isinstance(kind, list) and isinstance(value, list | dict):
        if kind[0] in (float, FLOAT32) and set(map(type, value)) == {float}:
            return value
        return [_fit(one, kind[0]) for one in (value if isinstance(value, list) else [value])]
    if isinstance(kind, dict) and isinstance(value, dict):
        if others := value.keys() - kind.keys():
            raise _MisfitError(f"it has {min(others)[:100]!r} too")
        return {name: _fit(value.get(name), own) for name, own in kind.items()}
    if kind is str:  # such as a chat, where a text is usual
        return _text(value) if isinstance(value, str) else _fit(value, JSON)
    if kind in (float, FLOAT32) and type(value) in (int, float):
        return float(value)
    if type(value) is kind and abs(value) < 2**63:
        return value
    raise _MisfitError(f"it has {json.dumps(value)[:60]} in the place of {_name_of(kind)}")


def _depth(value: Any) -> int:
    return 1 + _depth(value[0] if value else None) if isinstance(value, list) else 0


def _text(text: str) -> str:
    """Arrow takes no half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def _name_of(kind: Kind) -> str:
    return f"one {type(kind).__name__ if isinstance(kind, list | dict) else getattr(kind, '__name__', kind)}"


def _checked(kind: Any) -> Kind:
    if isinstance(kind, Mapping) and kind and all(isinstance(name, str) for name in kind):
        return {name: _checked(one) for name, one in kind.items()}
    if len(items := get_args(kind) if get_origin(kind) is list else kind if isinstance(kind, list) else ()) == 1:
        return [_checked(items[0])]
    if isinstance(name := getattr(kind, "__name__", kind), str) and name in _NAMED:
        return _NAMED[name]
    raise StartupError(f"A prediction's form has {kind!r}, but must be {_FORMS}.")


def _kind_in(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return name
        case ast.List(elts=[item]) | ast.Subscript(value=ast.Name(id="list"), slice=item):
            return [_kind_in(item)]
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_kind_in, keys), map(_kind_in, values), strict=True))
    raise SyntaxError
