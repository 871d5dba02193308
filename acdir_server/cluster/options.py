"""The flags for serving with several replicas."""

import re
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class ClusterOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    replicas: int | None = Field(
        None, ge=1, le=1024, description="Engines on Ray Serve, one for each GPU. Default: one engine, without Ray."
    )
    ray_address: str | None = Field(
        None, description="The Ray cluster that this machine is in: `auto` or HOST:PORT. Default: start a private Ray."
    )
    replica_timeout_s: float = Field(
        30, ge=5, description="Seconds of silence after which a replica's work goes to the others."
    )
    outage_timeout_s: float = Field(
        900, gt=0, description="Seconds without any replica after which the server exits with status 1."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.replicas is None and self.model_fields_set:
            raise ValueError(f"--{min(self.model_fields_set)} needs --replicas. Add it, with the number of GPUs")
        if self.ray_address and not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", self.ray_address):
            raise ValueError("--ray_address takes auto or HOST:PORT, no URL. Run this on a node of the cluster")
        return self
