"""Batch active learning: label next what adds most to the information gain."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._covariance.recognise import Kernel, require_kernel
from .._design.api import greedy_design
from .._domain.limits import Limits
from .._domain.quotas import Quotas, with_quotas
from .._util.checks import (
    TensorLike,
    as_count,
    as_indices,
    as_scale,
    as_tensor,
    first_entry,
    require_finite,
)
from .._util.modes import detached
from .._util.sparse import Sparse, as_sparse, dense, is_sparse, sparse_like, squared_norms, stacked
from .batches import Forward, Inputs
from .features import Extractor, Normalize, normalized
from .gradients import Gradients
from .head import head_forward
from .isolation import borrowed, seeded
from .layers import Reduce, joined
from .padding import Mask

_LEAST_SCORE = 1e-100  # stands for 0: such items come last, and are still told apart


@detached
def select_batch(
    model: nn.Module,
    layer: str | Gradients | None,
    pool: Inputs,
    size: int,
    *,
    noise: float,
    labeled: TensorLike | None = None,
    given: Inputs | None = None,
    scores: TensorLike | None = None,
    quotas: Quotas | None = None,
    kernel: Kernel | None = None,
    reduce: Reduce = "flatten",
    mask: Mask = None,
    normalize: Normalize = "rows",
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Tensor:
    """Choose the items of a pool to label next, greedily by the gain of their features.

    A label is taken to have the variance noise/score. Each pick then maximises
    log(1 + score·σ²(x)/noise), where σ² is the posterior variance given the labelled items and the
    picks before it, so a batch has high scores and is diverse. These are the picks of
    `greedy_design(features, size, noise=noise / scores, ...)`, which also gives their gain and its
    bound. Both are of that weighted gain, and say nothing of accuracy.

    For a classifier pass `layer=None` and `noise=0.1`. A hidden layer without scores is blind to
    what the model gets wrong, and can do worse than chance.

    Args:
        model: Any network. For features that are ready, `nn.Identity()` with the layer "".
        layer: A name from `model.named_modules()`, "" for the output, or `Gradients`. None is for
            a classifier that ends in an `nn.Linear`: the features are that layer's inputs, and by
            default an item's score is the chance of its second likeliest answer over that of the
            likeliest. Outputs are one class of several, unless they come from a sigmoid.
        pool: A `DataLoader`, a `Dataset`, a tensor of inputs, or sparse rows from torch or SciPy.
            A loader's sampler says which items are candidates; its order and `drop_last` change
            nothing. Sparse features stay sparse, and a network gets dense batches of them.
        size: How many items to choose.
        noise: The noise variance of a label with score 1, beside the normalised features. The
            larger it is, the more the scores count against diversity.
        labeled: The items that have labels already, as indices like the result's or as a mask.
        given: Labelled inputs that are not in the pool's data set. Beside `scores`, theirs are 1.
        scores: Quality or uncertainty, 0 or more, for each item of the data set: shape (N,). A
            labelled item's score says how far it covers the items like it. By default 1. Items that
            score 0 come last.
        quotas: `(labels, limit)`: a label for each item of the data set, and the most picks that
            may share one, as a number or a dict by label. Labelled items do not count.
        kernel: A GPyTorch kernel on the features. None is their inner product.
        reduce: How an output with more than two dimensions becomes a row; see `extract_features`.
        mask: Which tokens are real, if that is not found; see `extract_features`.
        normalize: "none", "rows", "global" or "centered"; see `extract_features`.
        forward: How to run a batch, as a function of (model, batch).
        batch_size: How many inputs to run at once; 256 by default. A `DataLoader` has its own.
        seed: Seeds the sketch, and whatever the network and the loader draw.

    Returns:
        Shape (size,), best first: indices into `pool.dataset` for a loader, and else into `pool`.

    Examples:
        >>> pool = torch.tensor([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
        >>> model = torch.nn.Identity()
        >>> et.neural.select_batch(model, "", pool, 1, noise=0.1, labeled=[0]).tolist()
        [2]
        >>> et.neural.select_batch(model, "", pool, 2, noise=0.1, scores=[0.8, 1, 0.3]).tolist()
        [1, 2]
    """
    name, with_doubt = "" if layer is None else layer, layer is None and scores is None
    extractor = Extractor(name, reduce, mask, normalize, forward, batch_size, seed)
    extractor.require_used(pool, "pool")
    if layer is None:
        if reduce != "flatten":
            raise ValueError(
                "reduce is given, but with layer=None the features are rows already. Drop it, or "
                "name a layer."
            )
        extractor = replace(extractor, forward=head_forward(forward, with_doubt=with_doubt))
    size, noise = as_count(size, "size"), as_scale(noise, "noise")
    require_kernel(kernel)
    ready = type(model) is nn.Identity and layer == "" and not (forward or callable(reduce))
    rows, items, known, count = _read(model, extractor, pool, labeled, ready)

    free = ~torch.isin(items, known)
    if size > free.sum():
        raise ValueError(
            f"size is {size}, but pool has {int(free.sum())} unlabelled items. Pass that or less."
        )
    if size == 0:
        return items[:0]
    weights = None if scores is None else _scores_of(items, scores, count)
    if is_sparse(rows):
        features = _sparse_features(rows, given, normalize)
    else:
        features = _joined(model, extractor, rows, items, given)
        if with_doubt:
            features, weights = features[:, :-1], features[:, -1].cpu()
        features = extractor.finished(features, "pool")

    candidate = nn.functional.pad(free, (0, features.shape[0] - len(free))).numpy()
    noises: Any = noise, None
    if weights is not None:
        weights = nn.functional.pad(weights, (0, len(candidate) - len(weights)), value=1.0)
        variances = noise / weights.clamp_min(_LEAST_SCORE)
        noises = variances[candidate], variances[~candidate]
    design = greedy_design(
        features[candidate],
        size,
        kernel=kernel,
        noise=noises[0],
        given=features[~candidate],
        given_noise=noises[1],
        quotas=None if quotas is None else _quotas_of(items[free], quotas, count),
    )
    assert design.indices is not None
    return items[free][design.indices.cpu()]


def _read(
    model: nn.Module, extractor: Extractor, pool: Any, labeled: TensorLike | None, ready: bool
) -> tuple[Any, Tensor, Tensor, int]:
    """Raw features, the items that they are of, the labelled items, and the data set's length."""
    labeled = [] if labeled is None else labeled
    if isinstance(pool, Dataset):
        pool = DataLoader(pool, extractor.step)
    if not isinstance(pool, DataLoader):
        kept_sparse = ready and is_sparse(pool)
        rows = as_sparse(pool, "pool") if kept_sparse else _raw(model, extractor, pool, "pool")
        count = rows.shape[0]
        known = as_indices(labeled, "labeled", count, allow_mask=True)
        return rows, torch.arange(count), known, count
    (items, step), count = _items_of(pool, extractor.seed), len(pool.dataset)  # type: ignore[arg-type]
    known = as_indices(labeled, "labeled", count, allow_mask=True)
    items = torch.cat([items, known]).unique()
    rows = _raw(model, extractor, _in_order(pool, items, step), "pool")
    if len(rows) != len(items):
        raise ValueError(
            f"pool gave {len(rows)} inputs for {len(items)} items, so they cannot be matched "
            "to indices. Use a collate_fn that keeps one row for each item."
        )
    return rows, items, known, count


def _raw(model: nn.Module, extractor: Extractor, inputs: Any, name: str) -> Tensor:
    if is_sparse(inputs):
        rows = as_sparse(inputs, name)
        numbers: Any = range(rows.shape[0])
        inputs = DataLoader(numbers, extractor.step, collate_fn=lambda i: dense(rows[i]))
    return extractor.raw(model, inputs, name).rows


def _joined(
    model: nn.Module, extractor: Extractor, rows: Tensor, items: Tensor, given: Inputs | None
) -> Tensor:
    """The pool's rows and then those of `given`, all finite."""
    if len(broken := items[~rows.isfinite().all(1).cpu()]):
        raise ValueError(
            f"The features of item {int(broken[0])} of pool are not finite. Check the network's "
            "weights, and that item."
        )
    outside = rows[:0] if given is None else _raw(model, extractor, given, "given")
    require_finite(outside, "features", "Check that row of given.")
    return joined(extractor.layer, [rows, outside])


def _sparse_features(pool: Sparse, given: Inputs | None, normalize: Normalize) -> Sparse:
    """The same, normalised by the steps that `normalized` takes, so that they round alike."""
    if normalize == "centered":
        raise ValueError(
            "normalize is 'centered', which would make the sparse pool dense. Use 'rows', "
            "'global' or 'none'."
        )
    rows = stacked([pool, sparse_like(given, "given", pool.shape[1])])
    entries, lengths = torch.from_numpy(rows.data), torch.from_numpy(rows.indptr).diff()
    if normalize == "global":
        entries.copy_(normalized(entries[None], "rows")[0] * rows.shape[0] ** 0.5)
    elif normalize == "rows":
        largest = torch.from_numpy(abs(rows).max(1).toarray().ravel())
        entries /= largest.where(largest > 0, 1).repeat_interleave(lengths)
        entries /= squared_norms(rows).where(largest > 0, 1).sqrt().repeat_interleave(lengths)
    return rows


def _scores_of(items: Tensor, scores: TensorLike, count: int) -> Tensor:
    values = as_tensor(scores, "scores").detach().to("cpu", torch.float64)
    if values.shape != (count,):
        raise ValueError(
            f"scores has shape {tuple(values.shape)} but pool's data set has {count} items. Pass "
            "one score for each, the labelled ones too."
        )
    bad = ~((values >= 0) & (values <= 1e30)) & torch.isin(torch.arange(count), items)
    if bad.any():
        raise ValueError(
            f"{first_entry(values, bad, 'scores')}. Pass scores from 0 to 1e30, for the labelled "
            "items too. For logarithms, pass their exp()."
        )
    return values[items]


def _quotas_of(candidates: Tensor, quotas: Quotas, count: int) -> Quotas:
    """Checked for the whole data set, since a label's items may all be labelled by now."""
    limits = with_quotas(Limits(), quotas, torch.arange(count))
    assert limits.labels is not None
    labels, caps = limits.labels[candidates], limits.caps.tolist()
    return labels, {label: caps[label] for label in labels.unique().tolist()}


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
