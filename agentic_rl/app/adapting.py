"""Fitting a translated config to the model and the devices, and saying what that changed."""

from pydantic import ValidationError

from agentic_rl.app.inputs import open_model_folder
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.compat.agentsdk.fitting import AtHand, fitted
from agentic_rl.config.load import Job, describe_errors
from agentic_rl.config.schema import Config
from agentic_rl.errors import UserError
from agentic_rl.models.context import trainable_context
from agentic_rl.models.registry import read_architecture


def adapted(job: Job, available: AvailableDevices) -> Config:
    if not job.translated_keys:
        return job.config
    model, keys = read_architecture(open_model_folder(job.config)), job.config.flat()
    model.max_position_embeddings = trainable_context(model)  # YaRN extends it
    accelerators = sum(available.free or ()) if available.device.is_accelerator else None
    changes = {
        key: value
        for key, value in fitted(keys, AtHand(model, accelerators)).items()
        if key in job.translated_keys and value != keys[key]
    }
    print("Read an AgentSDK config. The run's config.yaml has it in our keys.")
    for key, value in changes.items():
        print(f"  adapted to this model and machine: {key} from {keys[key]} to {value}")
    try:
        return job.config.with_values(changes)
    except ValidationError as error:
        raise UserError(f"after that, {describe_errors(error.errors())}") from None
