"""From an image, however it was saved, to the picture that a viewer would show."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps

from ..support.errors import PruningError
from .media import content_of, name_of


def read_image(cell: object, mode: str = "RGB") -> PIL.Image.Image:
    """Upright, with 8 bits a channel, and with white behind what is transparent."""
    try:
        image = _with_eight_bits(PIL.ImageOps.exif_transpose(_opened(cell)))
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
    except PIL.UnidentifiedImageError as error:
        raise PruningError(f"Cannot read the image{name_of(cell)}: it is empty, or of an unknown format.") from error
    except (OSError, ValueError, TypeError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise PruningError(f"Cannot read the image{name_of(cell)}: {error}.") from error


def _opened(cell: object) -> PIL.Image.Image:
    if isinstance(cell, np.ndarray):
        return PIL.Image.fromarray(cell)
    return cell if isinstance(cell, PIL.Image.Image) else PIL.Image.open(io.BytesIO(content_of(cell)))


def _with_eight_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion of deeper greys clips them at 255, which leaves nearly all of a picture white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, and not within 0 to {white}")
    return PIL.Image.fromarray((values * (255 / white)).round().astype(np.uint8))
