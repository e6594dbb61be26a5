"""The tuned form of a model on each kind of device. The start-up check decides if it is used."""

from typing import Any

from scaffold.workers.engine.paged import PagedModel


def tuned_model(model: Any) -> PagedModel | None:
    """None where the plain path is all there is."""
    if model.device.type == "cpu":
        from scaffold.workers.engine.cpu.model import cpu_model

        return cpu_model(model)
    if model.device.type == "cuda":
        from scaffold.workers.engine.gpu.model import gpu_model

        return gpu_model(model)
    return None
