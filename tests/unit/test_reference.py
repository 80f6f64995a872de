"""The process in which other tests take their reference answers."""

import importlib
import os

import pytest

from tests.support import reference

WORD = "harbour"


def shouted(ending):
    return WORD.upper() + ending


def test_it_runs_a_tests_functions_in_another_process():
    assert reference.run(os.getpid) != os.getpid()
    assert reference.run(lambda: shouted("!")) == "HARBOUR!"


def test_it_cannot_import_our_package():
    with pytest.raises(ModuleNotFoundError):
        reference.run(importlib.import_module, "sagemaker_hf_inference.core.errors")


def test_an_object_stays_there():
    words = reference.Kept(list, [WORD])
    words.append("ferry")
    assert words.apply(sorted) == ["ferry", WORD]
