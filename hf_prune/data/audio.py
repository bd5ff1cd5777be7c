"""From a clip of audio, however it was saved, to one channel at the model's sample rate."""

import io
import re
from collections.abc import Mapping

import numpy as np

from ..support.errors import PruningError
from .media import content_of, name_of

_SHORTEST_SECONDS = 0.05
#: A header states a size of this or more if the file was written as a stream, before its size was known.
_UNKNOWN_SIZE = 0x7FFF0000
#: The header of a compressed file only estimates its length.
_LEAST_SHARE_OF_FRAMES = 0.95


def read_audio(cell: object, rate: int) -> np.ndarray:
    """The mean of its channels, as floats between -1 and 1."""
    from scipy.signal import resample_poly

    try:
        values, own_rate = _from_array(cell) if isinstance(cell, Mapping) and "array" in cell else _from_file(cell)
        if len(values) < _SHORTEST_SECONDS * own_rate:
            raise ValueError(f"it lasts only {len(values) / own_rate:.3f} seconds")
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinity")
    except (OSError, ValueError, TypeError) as error:
        raise PruningError(f"Cannot read the clip{name_of(cell)}: {str(error).rstrip('.')}.") from error
    return resample_poly(values.mean(axis=1), rate, own_rate).astype(np.float32)


def _from_array(cell: Mapping[str, object]) -> tuple[np.ndarray, int]:
    values, rate = np.atleast_2d(np.asarray(cell["array"])), cell.get("sampling_rate")
    if not isinstance(rate, int | float | np.integer) or rate < 1:
        raise ValueError(f"its sampling_rate is {rate!r}")
    if values.dtype.kind != "f":
        if values.dtype not in (np.int16, np.int32):
            raise ValueError(f"its values are {values.dtype}, whose range is unclear. Give floats between -1 and 1")
        values = values / -float(np.iinfo(values.dtype).min)
    return values.T if len(values) < values.shape[1] else values, int(rate)


def _from_file(cell: object) -> tuple[np.ndarray, int]:
    """The values, [frames, channels], and their rate."""
    try:
        import soundfile
    except ImportError as error:
        raise PruningError("audio files need soundfile: pip install soundfile") from error
    try:
        with soundfile.SoundFile(io.BytesIO(content_of(cell))) as file:
            values = file.read(dtype="float32", always_2d=True)
            if _is_cut_short(file.extra_info) or len(values) < _LEAST_SHARE_OF_FRAMES * file.frames:
                raise ValueError("it is cut short")
            return values, file.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is not a whole WAV, FLAC, Ogg, MP3 or AIFF file ({error.error_string})") from error


def _is_cut_short(log: str) -> bool:
    """libsndfile reads what is left of such a file, and says so only in its log."""
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log)
    ends_within_a_page = "Junk after the last page" in log and "lacks an end-of-stream" in log
    return ends_within_a_page or bool(sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE)
