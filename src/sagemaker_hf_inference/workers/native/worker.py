"""A native worker's process."""

import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Stream
from sagemaker_hf_inference.workers.link import Answers, Batch, Began, Cancel, Chunk, End
from sagemaker_hf_inference.workers.process import loop, startup, watchdog
from sagemaker_hf_inference.workers.process.connection import WorkerLink


def main(folder: Path) -> None:
    link = WorkerLink(folder)
    server = {"server_name": "native", "server_version": metadata.version("sagemaker-hf-inference")}
    service, assignment = startup.join_front(link, server)
    timeout = assignment.settings.timeout
    while True:
        batch = link.receive()
        if not isinstance(batch, Batch):  # a Cancel that crossed its stream's end
            continue
        link.send(Began(batch.number))
        answers = loop.answer(service, batch.requests, timeout)
        streams = {index: answer for index, answer in enumerate(answers) if isinstance(answer, Stream)}
        link.send(Answers([answer.head if isinstance(answer, Stream) else answer for answer in answers], list(streams)))
        cancelled: set[tuple[int, int]] = set()
        for index, stream in streams.items():
            link.send(_relay(link, stream, (batch.number, index), cancelled, timeout))
        del batch, answers, streams  # they may be large, and the next batch far off


def _relay(
    link: WorkerLink, stream: Stream, place: tuple[int, int], cancelled: set[tuple[int, int]], timeout: float
) -> End:
    try:
        with closing(stream.chunks):
            while place not in cancelled:
                with watchdog.deadline(timeout):
                    chunk = next(stream.chunks, None)
                if chunk is None:
                    break
                link.send(Chunk(chunk))
                while link.has_message() and isinstance(message := link.receive(), Cancel):
                    cancelled.add((message.number, message.index))
    except InferenceError as error:
        return End(error.message)
    return End()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
