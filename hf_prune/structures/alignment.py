"""The widths that quantisers and kernels accept.

A quantiser cuts each row of a matrix into blocks. A layer's width is the length of the rows of its output projection.
If that is not whole blocks, the quantiser fails, skips the matrix or stores it with more bits.
"""

#: The block of each quantiser that a user can name: llama.cpp's K and I types, and the others' defaults.
QUANTIZER_BLOCKS = {"gguf": 256, "fp8": 128, "torchao": 128, "bitsandbytes": 64}
#: All quantisers but llama.cpp's accept the first. A layer takes the largest that leaves it a choice.
_DEFAULT_BLOCKS, _FEWEST_BLOCKS = (128, 64), 4
#: The bits of a weight in llama.cpp's smallest type, and in the type that replaces it where rows are not whole blocks.
_FEWEST_BITS, _FALLBACK_BITS = 1.56, 4.5


def default_block(width: int) -> int | None:
    """None for a layer that is too narrow for any."""
    return next((block for block in _DEFAULT_BLOCKS if _FEWEST_BLOCKS * block <= width), None)


def may_grow_in_gguf(width: int, original: int, hidden: int, matrices: int) -> bool:
    """Whether some type of llama.cpp's stores an MLP of this width in more bytes than one of the original width.

    Its output projection has rows of its width, and its other `matrices - 1` have rows of the `hidden` size.
    """

    def bits(row: int) -> float:
        return _FALLBACK_BITS if row % QUANTIZER_BLOCKS["gguf"] else _FEWEST_BITS

    new, old = (units * (bits(units) + (matrices - 1) * bits(hidden)) for units in (width, original))
    return new > old
