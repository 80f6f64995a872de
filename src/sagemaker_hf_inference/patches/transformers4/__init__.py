"""Have scripts that were written for transformers 4 run on 5, and those written for 5 go on running."""

import sys

from sagemaker_hf_inference.core.errors import raised_in
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.patches.registry import Options, Scope

FOR_SCRIPTS_ON_5 = Options(releases=">=5", scope=Scope.SCRIPT)
ADVICE = (
    "If the script was written for transformers 4, the line transformers==4.57.* in code/requirements.txt "
    "brings that back."
)


def may_be_the_cause(error: BaseException) -> bool:
    """Whether an error is about something that transformers lacks or no longer takes."""
    is_five = "transformers" in sys.modules and not is_transformers_before(5)
    if not (is_five and isinstance(error, AttributeError | ImportError | TypeError | NotImplementedError)):
        return False
    if isinstance(error, ImportError):  # which transformers also raises for another library
        return str(error.name).partition(".")[0] == "transformers"
    owner = getattr(error, "obj", None)
    places = raised_in(error), type(owner).__module__, getattr(owner, "__module__", None)
    return any(str(place).partition(".")[0] == "transformers" for place in places)
