"""A native worker's process."""

import sys
from pathlib import Path

from sagemaker_hf_inference.core.version import own_version
from sagemaker_hf_inference.workers.process import startup
from sagemaker_hf_inference.workers.process.connection import WorkerLink


def server_properties() -> dict[str, str]:
    """What a hook's context says of the server."""
    return {"server_name": "native", "server_version": own_version()}


def main(folder: Path) -> None:
    _, loop = startup.join_front(WorkerLink(folder), server_properties())
    loop.run_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
