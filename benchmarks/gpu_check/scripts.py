"""A user's own hooks, from the folder `code`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.contenders import JSON, Running
from benchmarks.gpu_check import folders
from benchmarks.gpu_check.folders import HAS_GPU
from benchmarks.gpu_check.judging import require, same_vectors
from benchmarks.gpu_check.serving import ENCODER_ENGINE, LENGTHS, Findings, answers, on_cpu, serving
from sagemaker_hf_inference.tools.bench import measure

_CODE = Path(__file__).with_name("code")
_TEXTS = folders.texts(LENGTHS + [20] * 18)
_REQUESTS = [{"inputs": text} for text in _TEXTS]


def overlapped(scratch: Path) -> Findings:
    folder = folders.bert(scratch)
    reference = _means_on_cpu(folder)

    def beside(server: Running, faulty: list[Any]) -> tuple[list[int], str, set[int]]:
        """The statuses of faulty requests that are sent among the others, how right those are, and who answered."""
        bodies = [json.dumps(one).encode() for one in [*_REQUESTS[:8], *faulty, *_REQUESTS[8:]]]
        replies = uvloop.run(measure(server.url, bodies, JSON, 32)).replies
        statuses = [replies.pop(8).status for _ in faulty]
        require(all(reply.status == 200 for reply in replies), f"others got {[reply.status for reply in replies]}")
        given = [json.loads(reply.body) for reply in replies]
        return statuses, same_vectors([one["vector"] for one in given], reference), {one["process"] for one in given}

    with serving(folder, _REQUESTS[0], ENCODER_ENGINE, "--batch-hooks", f"--code={_CODE / 'breaking'}") as server:
        _, figures, first = beside(server, [])
        yield figures
        statuses, figures, processes = beside(server, [{"ids": [10**6]}, {"ids": [-1]}, {"ids": [5] * 600}])
        # On a CPU the model itself refuses them, and a text that is too long is then the script's fault.
        require(statuses[:2] == [400, 400] and statuses[2] in ([400] if HAS_GPU else [400, 500]), f"got {statuses}")
        require(processes == first, "ids that the model lacks have ended the worker")
        yield f"beside ids and positions that the model lacks, {figures}"
        statuses, figures, _ = beside(server, [{"break": True}])
        require(statuses == [500], f"the request that broke the context got {statuses}")
        require(not beside(server, [])[2] & first, "the worker with the broken context still answers")
        yield f"beside a request that breaks the context, {figures}"


def awaiting(scratch: Path) -> Findings:
    folder = folders.bert(scratch)
    with serving(folder, _REQUESTS[0], ENCODER_ENGINE, "--batch-hooks", f"--code={_CODE / 'awaiting'}") as server:
        reference = _means_on_cpu(folder)
        for in_thread in (False, True):
            given = answers(server, [one | {"in_thread": in_thread} for one in _REQUESTS], len(_REQUESTS))
            require((most := max(one["waiting"] for one in given)) > 1, "the requests did not wait side by side")
            figures = same_vectors([one["vector"] for one in given], reference)
            yield f"{most} waiting at once, the model called in {'a thread' if in_thread else 'the hook'}, {figures}"


def _means_on_cpu(folder: Path) -> list[Any]:
    return [np.mean(tokens[0], axis=0) for tokens in on_cpu("feature-extraction", folder)(_TEXTS)]
