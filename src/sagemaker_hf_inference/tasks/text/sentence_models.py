"""Which of our tasks serves a sentence-transformers or SetFit folder, and whether the library must run it."""

from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, EMBEDDER, Layout
from sagemaker_hf_inference.models.task_inference import SETFIT_HEAD, is_setfit
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.text.cross_encoders import CrossEncoder
from sagemaker_hf_inference.tasks.text.sentence_library import LibraryCrossEncoder, LibraryEmbeddings
from sagemaker_hf_inference.tasks.text.sentences import SentenceEmbeddings
from sagemaker_hf_inference.tasks.text.setfit import LibrarySetFit, SetFit

PIPELINES = {EMBEDDER: "feature-extraction", CROSS_ENCODER: "text-classification"}  # that our own tasks build on


def sentence_task(name: str, folder: Path, *, may_unpickle: bool) -> tuple[type[Task], Layout] | None:
    """The task's class and the model's layout, or None if a plain pipeline serves it."""
    ours: type[Task]
    library: type[Task]
    saved = Layout(folder)
    if name == "text-classification" and is_setfit(folder):
        if not may_unpickle:
            raise StartupError(
                f"The model's {SETFIT_HEAD} is a pickle from the Hub, which can run any code on this machine. "
                "If you trust its maker, set HF_TRUST_REMOTE_CODE=true."
            )
        kind, ours, library = EMBEDDER, SetFit, LibrarySetFit
    elif name in ("sentence-embeddings", "sentence-similarity"):
        kind, ours, library = EMBEDDER, SentenceEmbeddings, LibraryEmbeddings
    elif name == "text-ranking" or (name == "text-classification" and _is_cross_encoder(saved)):
        kind, ours, library = CROSS_ENCODER, CrossEncoder, LibraryCrossEncoder
    else:
        return None
    layout = Layout(folder, kind)
    return library if layout.obstacle() else ours, layout


def _is_cross_encoder(saved: Layout) -> bool:
    """Older releases of the library saved no modules, and left only the function for the scores in config.json."""
    return saved.kind == CROSS_ENCODER or (saved.score_function is not None and not saved.modules)
