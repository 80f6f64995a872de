"""Whatever JSON a caller sends for a task's parameter, it is accepted or refused with a 400, and never quoted."""

import contextlib
import importlib
import pkgutil

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect as types

from sagemaker_hf_inference.codecs.query import read_query
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server import protocols
from sagemaker_hf_inference.tasks.parameters import check_parameters
from sagemaker_hf_inference.tasks.spec import all_specs

SECRET = "xyzzy"
ODD = [None, True, 0, 1, -1, 2**31, 2**64, 10**400, 0.5, float("nan"), float("-inf"), "", "\ud800", SECRET, [], {}]
VALUES = st.recursive(
    st.sampled_from(ODD) | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["type", "value"]), inner),
    max_leaves=8,
)


def all_fields(fields):
    for name, field in fields.items():
        yield name, field
        yield from all_fields(field.members or {})


FIELDS = {(name, field.kind): field for spec in all_specs().values() for name, field in all_fields(spec.fields)}


def send_as_each_parameter(value):
    for (name, _), field in FIELDS.items():
        try:
            check_parameters({name: value}, {name: field}, lambda name: True)
        except InferenceError as error:
            assert (error.status, SECRET in str(error)) == (400, False), name


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one], lambda one: [one, 1], lambda one: [[[1], one]]])
def test_odd_values(wrap):
    for value in ODD:
        send_as_each_parameter(wrap(value))


@given(VALUES)
@settings(max_examples=60)
def test_any_json(value):
    send_as_each_parameter(value)


def test_no_union_has_a_fixed_tuple():
    """msgspec 0.23 can end the process when it converts a list to a union of a fixed tuple and a bounded type."""
    for module in pkgutil.iter_modules(protocols.__path__, f"{protocols.__name__}."):
        importlib.import_module(module.name)
    structs = [msgspec.Struct]
    for struct in structs:
        structs += struct.__subclasses__()
    found = [types.type_info(kind) for _, kind in FIELDS]
    for struct in structs:
        if struct.__module__.startswith("sagemaker_hf_inference."):
            with contextlib.suppress(TypeError):  # it is only ever written
                found.append(types.type_info(struct))
    seen = set()
    for kind in found:
        if id(kind) in seen:  # a struct may hold itself
            continue
        seen.add(id(kind))
        found += [getattr(kind, name) for name in ("type", "item_type", "value_type") if hasattr(kind, name)]
        found += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ()), *getattr(kind, "fields", ())]
    unions = [[getattr(one, "type", one) for one in kind.types] for kind in found if isinstance(kind, types.UnionType)]
    mixed = [members for members in unions if sum(not isinstance(one, types.NoneType) for one in members) > 1]

    assert mixed
    assert [members for members in mixed if types.TupleType in map(type, members)] == []


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    ("task", "name"), [("feature-extraction", "return_tensors"), ("text-generation", "continue_final_message")]
)
def test_0_and_1_in_a_query_are_flags_even_where_a_text_would_do(task, name, number):
    known = all_specs()[task].fields
    parameters = read_query(f"{name}={number}", lambda name, value: known[name].accepts(value))

    assert check_parameters(parameters, known, lambda name: True)[name] is bool(number)


@pytest.mark.parametrize("value", [np.int64(2), np.float32(0.5), np.array([1, 2]), (1, 2), [np.int64(1)]])
def test_an_object_that_a_hook_made_is_passed_on_as_it_is(value):
    for (name, _), field in FIELDS.items():
        assert check_parameters({name: value}, {name: field}, lambda name: True)[name] is value
