"""The `container` section, which a job file and a partition of the cluster file share."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from clusterrun.errors import Mistake
from clusterrun.spec.container_paths import SQUASHFS_SUFFIXES, parse_mount
from clusterrun.spec.reading.values import SCALAR, Choice, Line, Section, one_or_many, to_line, to_list

Runtime = Literal["apptainer", "enroot"]
# docker://ubuntu, and as Pyxis takes them: nvcr.io#nvidia/pytorch, ubuntu:22.04
_IN_A_REGISTRY = re.compile(r"[a-z-]+://.*|\w[\w.:-]*#.+|\w[\w./-]*:[\w.-]+(?<!\.sif)(?<!\.sqsh)")


def _to_image(value: Any) -> str:
    image = to_line(value)
    if _IN_A_REGISTRY.fullmatch(image):
        raise ValueError(
            "which is in a registry. Every rank of every attempt would fetch it, and might get another version.\n"
            "Make a file of it with `apptainer pull` or `enroot import`, and name that."
        )
    return image


def _to_mounts(value: Any) -> list[str]:
    mounts = [to_line(item) for item in to_list(value)]
    for mount in mounts:
        parse_mount(mount)
    return mounts


class ContainerSection(Section):
    image: Annotated[Line, BeforeValidator(_to_image)] | None = Field(
        default=None, description="The image that the command runs in."
    )
    mounts: Annotated[tuple[str, ...], BeforeValidator(_to_mounts), one_or_many(SCALAR)] = Field(
        default=(), description="Further folders for the container: PATH or PATH:INSIDE, and :ro for read-only."
    )
    runtime: Choice[Runtime] | None = Field(default=None, description="What starts the image.")


def completed(own: ContainerSection, defaults: ContainerSection) -> ContainerSection:
    """A job's section with its partition's defaults, so that it has an image and a runtime. Raises Mistake."""
    image = own.image or defaults.image
    if not image:
        raise Mistake(
            "container.image", "and no partition gives one.\nName the image's file, as in `image: train.sif`."
        )
    runtime = own.runtime or _runtime_for(image, defaults.runtime)
    if runtime == "enroot" and image.endswith(".sif"):
        raise Mistake("container.runtime", f"which can't start {image}.\nUse apptainer, or a .sqsh image.")
    mounts = tuple(dict.fromkeys([*defaults.mounts, *own.mounts]))
    return ContainerSection(image=image, mounts=mounts, runtime=runtime)


def _runtime_for(image: str, of_the_site: Runtime | None) -> Runtime:
    if image.endswith(".sif"):
        return "apptainer"
    return of_the_site or ("enroot" if image.endswith(SQUASHFS_SUFFIXES) else "apptainer")
