"""Load a model as the server would, and say how it would be served."""

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.settings import Settings


def describe(source: str, settings: Settings) -> Description:
    import uvloop

    from sagemaker_hf_inference.tools.local_model import local_model

    async def load() -> Description:
        async with local_model(source, settings) as model:
            assert model.description
            return model.description

    return uvloop.run(load())


def findings(source: str, description: Description, settings: Settings) -> dict[str, str]:
    mode = replace(description.mode, advice="") if settings.samples else description.mode  # which is to use --samples
    engine = description.engine or "the model's own forward pass"
    if description.engine and not (description.uses_defaults("predict") or description.facts.engine_note):
        engine += f", if {description.steps['predict']} calls the model in the usual way"
        engine += "" if settings.samples else ". --samples shows what its calls run on"
    return {
        "Model": source,
        "Script": description.script or "none",
        **{step.capitalize(): function for step, function in description.steps.items()},
        "Task": description.task or "the script's own",
        "Engine": engine,
        "Mode": str(mode),
        "Batching": f"up to {settings.batch_size} requests" if mode.batches else "one request at a time",
    }
