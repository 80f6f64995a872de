"""Load a model as the server would, and say how it would be served."""

from sagemaker_hf_inference.settings import Settings


def findings(source: str, settings: Settings) -> dict[str, str]:
    import uvloop

    from sagemaker_hf_inference.tools.local_model import local_model

    async def load() -> dict[str, str]:
        async with local_model(source, settings) as model:
            description = model.current.description
            assert description
            return {
                "Model": source,
                "Script": description.script or "none",
                **{step.capitalize(): function for step, function in description.steps.items()},
                "Task": description.task or "the script's own",
                "Engine": description.engine or "the model's own forward pass",
                "Batching": f"up to {settings.batch_size} requests" if description.batches else "one request at a time",
            }

    return uvloop.run(load())
