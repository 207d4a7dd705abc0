"""The class that a `Processor` names if the first release pickled it."""

from typing import Any


class ImagePipeline:
    """It only carries that processor's image transforms, from which a chain is compiled anew."""

    on_frames: list[Any]
    on_tensors: list[Any]
