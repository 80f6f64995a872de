"""Reference answers, taken in a child process that cannot import our package.

A test's own process will not do: our patches stay on transformers and torch once any test has loaded a model.
One child serves all the tests of a process, so the libraries are imported only once more.

    expected = reference.run(lambda: transformers.AutoTokenizer.from_pretrained(folder)("A text.").input_ids)
    stock = reference.pipeline("text-classification", folder)
    expected = stock("A text.", top_k=2)

Functions, with what they refer to, their arguments and their results are copied by cloudpickle.
"""

import atexit
import functools
import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
import weakref
from itertools import count

import cloudpickle

_ENVIRON = dict(os.environ)  # before any test changes it
_one_at_a_time = threading.Lock()
_numbers = count()
_dropped = []  # the numbers of kept objects that the child has yet to free


def run(function, /, *arguments, **keywords):
    """What `function` returns, or raises, in the child."""
    return _ask(function, arguments, keywords)


class Kept:
    """An object that `make` makes in the child, where it stays. Calls of it and of its methods are passed on."""

    def __init__(self, make, /, *arguments, **keywords):
        self._number = next(_numbers)
        _ask(make, arguments, keywords, keep_as=self._number)
        weakref.finalize(self, _dropped.append, self._number)

    def apply(self, function, /, *arguments, **keywords):
        """What `function` returns for the object and these arguments."""
        return _ask(function, arguments, keywords, first=self._number)

    def __call__(self, *arguments, **keywords):
        return self.apply(lambda kept: kept(*arguments, **keywords))

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: self.apply(lambda kept: getattr(kept, name)(*arguments, **keywords))


def copy_of(model):
    """A copy in the child of a model that the test has made, and that we have not served."""
    return Kept(lambda: model)


def pipeline(task, folder, **options):
    """transformers' own pipeline for the model in `folder`."""

    def make():
        import transformers

        return transformers.pipeline(task, str(folder), **options)

    return Kept(make)


@functools.cache
def _child():
    # Run as a string, since a file would put its folder on the path, where `models` and others hide real packages.
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_ENVIRON)
    atexit.register(lambda: (child.kill(), child.communicate()))
    return child


def _ask(function, arguments, keywords, first=None, keep_as=None):
    for name, module in list(sys.modules.items()):
        if name.startswith("tests."):  # the child cannot import these, as they import our package
            cloudpickle.register_pickle_by_value(module)
    call = cloudpickle.dumps((function, arguments, keywords))
    with _one_at_a_time:
        dropped = [_dropped.pop() for _ in range(len(_dropped))]
        pickle.dump((call, os.getcwd(), first, keep_as, dropped), _child().stdin)
        _child().stdin.flush()
        result, error, trace = pickle.loads(pickle.load(_child().stdout))
    if error:
        raise error from RuntimeError(f"In the reference's process:\n{trace}")
    return result


def _serve():
    sys.modules.update(sagemaker_hf_inference=None, openvino_telemetry=None)  # so that importing them fails
    replies, kept = os.fdopen(os.dup(1), "wb"), {}
    os.dup2(2, 1)
    gc.set_threshold(200_000)  # as in conftest.py
    while sys.stdin.buffer.peek():
        call, folder, first, keep_as, dropped = pickle.load(sys.stdin.buffer)
        for number in dropped:
            del kept[number]
        try:
            os.chdir(folder)
            function, arguments, keywords = pickle.loads(call)
            result = function(*([] if first is None else [kept[first]]), *arguments, **keywords)
            if keep_as is not None:
                kept[keep_as], result = result, None
            reply = cloudpickle.dumps((result, None, None))
        except Exception as error:
            reply = cloudpickle.dumps((None, error, traceback.format_exc()))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
