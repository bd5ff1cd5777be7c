"""New inputs from old ones. The teacher answers each afresh, so a change need not keep a sample's meaning."""

import dataclasses

import torch
from torch import Tensor, nn

from ..calibration.batches import Batch

#: A crop keeps at least this share of each side.
_SMALLEST_CROP = 0.5
#: Another image is blended in by up to this share.
_MOST_BLEND = 0.5
#: The share of a repeated text's tokens that are replaced.
_REPLACED = 0.15


def varied_images(batch: Batch) -> Batch:
    """Each image cropped, perhaps mirrored, and blended with another. Other kinds of batch stay as they are."""
    images = next(iter(batch.inputs.values()))
    if batch.inputs.keys() != {"pixel_values"} or images.ndim != 4 or not images.is_floating_point():
        return batch
    count = len(images)
    sides = _SMALLEST_CROP + (1 - _SMALLEST_CROP) * torch.rand(count, 2)
    centres = (2 * torch.rand(count, 2) - 1) * (1 - sides)
    sides[:, 0] *= torch.randint(2, (count,)) * 2 - 1
    transforms = torch.cat([torch.diag_embed(sides), centres[..., None]], dim=2).to(images.device)
    grid = nn.functional.affine_grid(transforms, list(images.shape), align_corners=False)
    crops = nn.functional.grid_sample(images.float(), grid, padding_mode="reflection", align_corners=False)
    shares = (_MOST_BLEND * torch.rand(count, 1, 1, 1).square()).to(crops)
    return dataclasses.replace(batch, inputs={"pixel_values": crops.lerp(crops.roll(1, 0), shares)})


def varied_tokens(batch: Batch, ordinary_ids: Tensor) -> Batch:
    """Some tokens replaced by random ones. Only `ordinary_ids` are taken out or put in."""
    ids = batch.inputs["input_ids"]
    is_replaced = (torch.rand(ids.shape) < _REPLACED) & torch.isin(ids.cpu(), ordinary_ids)
    others = ordinary_ids[torch.randint(len(ordinary_ids), ids.shape)]
    varied = torch.where(is_replaced, others, ids.cpu()).to(ids.device)
    return dataclasses.replace(batch, inputs=batch.inputs | {"input_ids": varied})
