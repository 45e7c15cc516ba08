"""The `container` section, which a job file and a partition of the cluster file share."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from clusterrun.spec.reading.values import SCALAR, Choice, Line, Section, one_or_many, to_list


class ContainerSection(Section):
    image: Line | None = Field(default=None, description="The image that the command runs in.")
    mounts: Annotated[tuple[Line, ...], BeforeValidator(to_list), one_or_many(SCALAR)] = Field(
        default=(), description="Further folders for the container: PATH, or PATH:INSIDE."
    )
    runtime: Choice[Literal["apptainer", "enroot"]] | None = Field(default=None, description="What starts the image.")
