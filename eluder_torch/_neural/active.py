"""Batch active learning: label next what adds most to the information gain."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._covariance.recognise import Kernel, require_kernel
from .._design.api import greedy_design
from .._util.checks import TensorLike, as_count, as_indices, as_scale, require_finite
from .._util.modes import detached
from .batches import Forward, Inputs
from .features import Extractor, Normalize
from .gradients import Gradients
from .isolation import borrowed, seeded
from .layers import Reduce


@detached
def select_batch(
    model: nn.Module,
    layer: str | Gradients,
    pool: Inputs,
    size: int,
    *,
    noise: float,
    labeled: TensorLike | None = None,
    given: Inputs | None = None,
    kernel: Kernel | None = None,
    reduce: Reduce = "flatten",
    normalize: Normalize = "rows",
    forward: Forward | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> Tensor:
    """Choose the items of a pool to label next, greedily by the gain of their features.

    Each pick maximises log(1 + σ²(x)/noise), where σ² is the posterior variance given the labelled
    items and the picks before it, so a batch is diverse. For a classifier, the head's `Gradients`
    of the top log-probability, with normalize="none", are better features than a hidden layer.

    Args:
        model: Any network.
        layer: A name from `model.named_modules()`, "" for the output, or `Gradients`.
        pool: A `DataLoader`, a `Dataset` or a tensor of inputs. A loader's sampler says which
            items are candidates; its order and `drop_last` change nothing.
        size: How many items to choose.
        noise: The noise variance of a label, beside the normalised features.
        labeled: The items that have labels already, as indices like the result's or as a mask.
        given: Labelled inputs that are not in the pool's data set.
        kernel: A GPyTorch kernel on the features. None is their inner product.
        reduce: How an output with more than two dimensions becomes a row; see `extract_features`.
        normalize: "none", "rows", "global" or "centered"; see `extract_features`.
        forward: How to run a batch, as a function of (model, batch).
        batch_size: How many inputs to run at once. A `DataLoader` keeps its own.
        seed: Seeds the sketch, and whatever the network and the loader draw.

    Returns:
        Shape (size,), best first: indices into `pool.dataset` for a loader, and else into `pool`.

    Examples:
        >>> pool = torch.tensor([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
        >>> model = torch.nn.Identity()
        >>> et.neural.select_batch(model, "", pool, 1, noise=0.1, labeled=[0]).tolist()
        [2]
    """
    extractor = Extractor(layer, reduce, normalize, forward, batch_size, seed)
    size, noise = as_count(size, "size"), as_scale(noise, "noise")
    require_kernel(kernel)
    labeled = [] if labeled is None else labeled
    if isinstance(pool, Dataset):
        pool = DataLoader(pool, extractor.batch_size)
    if isinstance(pool, DataLoader):
        items, step = _items_of(pool, extractor.seed)
        known = as_indices(labeled, "labeled", len(pool.dataset), allow_mask=True)  # type: ignore[arg-type]
        items = torch.cat([items, known]).unique()
        rows = extractor.raw(model, _in_order(pool, items, step), "pool").rows
        if len(rows) != len(items):
            raise ValueError(
                f"pool gave {len(rows)} inputs for {len(items)} items, so they cannot be matched "
                "to indices. Use a collate_fn that keeps one row for each item."
            )
    else:
        rows = extractor.raw(model, pool, "pool").rows
        known = as_indices(labeled, "labeled", len(rows), allow_mask=True)
        items = torch.arange(len(rows))

    free = ~torch.isin(items, known)
    if size > free.sum():
        raise ValueError(
            f"size is {size}, but pool has {int(free.sum())} unlabelled items. Pass that or less."
        )
    if size == 0:
        return items[:0]
    if len(broken := items[~rows.isfinite().all(1).cpu()]):
        raise ValueError(
            f"The features of item {int(broken[0])} of pool are not finite. Check the network's "
            "weights, and that item."
        )
    outside = rows[:0] if given is None else extractor.raw(model, given, "given").rows
    require_finite(outside, "features", "Check that row of given.")
    features = extractor.finished(extractor.joined([rows, outside]), "pool")
    candidate = nn.functional.pad(free, (0, len(outside))).to(features.device)
    design = greedy_design(
        features[candidate], size, kernel=kernel, noise=noise, given=features[~candidate]
    )
    assert design.indices is not None
    return items[free][design.indices.cpu()]


def _items_of(loader: DataLoader[Any], seed: int) -> tuple[Tensor, int]:
    """The indices that a loader draws from, and its batch size."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        raise TypeError(
            f"pool reads a {type(loader.dataset).__name__} with batch_size={loader.batch_size}, "
            "so its items have no indices. Use a data set with __getitem__, and a batch size."
        )
    with seeded(seed), borrowed(loader):
        if loader.batch_size is None:  # it has a batch sampler of its own
            batches = [list(batch) for batch in loader.batch_sampler]
        else:
            batches = [list(loader.sampler)]
    items = as_indices([i for batch in batches for i in batch], "pool.sampler", len(loader.dataset))  # type: ignore[arg-type]
    return items, loader.batch_size or max(map(len, batches), default=1)


def _in_order(loader: DataLoader[Any], items: Tensor, step: int) -> DataLoader[Any]:
    """The same workers and collate_fn, on exactly these items."""
    ordered, batches = copy.copy(loader), [part.tolist() for part in items.split(step) if len(part)]
    vars(ordered).update(batch_sampler=batches, sampler=None, in_order=True)
    return ordered
