"""Cholesky factors and inverses by blocks of rows, without gradients.

Nearly all the work is in matrix products, which outrun LAPACK's potrf and potri on the CPU, and
the half of the matrix below the diagonal blocks is never computed. There is at most one batch
dimension.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._util.memory import empty
from .linalg import identity

# What a fast path raises where it would lose digits, as a failed factorisation does.
Unresolved = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def row_blocks(size: int, like: Tensor) -> list[slice]:
    """How to split a matrix of this size, with the batch and the device of the matrices `like`."""
    many = like.ndim > 2 and like.shape[0] * size**2 > 2**17
    if not like.is_cpu or size <= (48 if many else 128):
        return [slice(0, size)]
    step = 32 if many and size <= 256 else 64 if size <= 768 else 128
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def one_batch(matrices: Tensor) -> Tensor:
    return matrices if matrices.ndim <= 3 else matrices.flatten(0, -3)


def take_rows(matrix: Tensor, rows: slice) -> Tensor:
    """matrix[..., rows, :]. For a small matrix, even a view of all of it has a cost that shows."""
    whole = not rows.start and rows.stop in (None, matrix.shape[-2])
    return matrix if whole else matrix[..., rows, :]


def plus_product(
    base: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta·base + alpha·left·right."""
    add = base.addmm if left.ndim == 2 else base.baddbmm
    return add(left, right, beta=beta, alpha=alpha)


def _product_into(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Store left·right and return it. A batched product is slow to write into a view."""
    if target.ndim == 2:
        return torch.mm(left, right, out=target)
    target.copy_(product := left @ right)
    return product


def padded_empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Matrices with gaps, as rows a power of two apart evict each other from the cache."""
    wider = (*shape[:-1], shape[-1] + 64 // like.dtype.itemsize)
    return empty(wider, like.device, like.dtype)[..., : shape[-1]]


def _root(corner: Tensor) -> Tensor:
    """The inverse of an upper triangle."""
    unit = identity(corner.shape[-1], corner)
    return torch.linalg.solve_triangular(corner.mT, unit, upper=False).mT  # type: ignore[no-any-return]


def factorise(
    rows_of: Callable[[slice], Tensor], blocks: Sequence[slice], *, careful: bool
) -> list[Tensor]:
    """U with UᵀU = A, in the upper triangle of the first result. The rest serve `inverse`.

    `rows_of(block)` is A[block, block.start:], which is left as it is. Unless `careful`, the
    inverses of the diagonal blocks stand in for triangular solves. That is faster, but multiplies
    the error by up to the root of the condition number, and a failure does not raise.
    """
    rows, size = rows_of(blocks[0]), blocks[-1].stop
    if len(blocks) == 1:
        return [torch.linalg.cholesky_ex(rows.mT, check_errors=careful).L.mT]
    upper = padded_empty((*rows.shape[:-2], size, size), rows)
    roots = []
    for block in blocks:
        if block.start:
            above = upper[..., : block.start, block.start :]
            rows = rows_of(block)
            rows = plus_product(rows, above[..., : rows.shape[-2]].mT, above, alpha=-1)
        corner, beside = rows.tensor_split([rows.shape[-2]], -1)
        corner = torch.linalg.cholesky_ex(corner.mT, check_errors=careful).L.mT
        upper[..., block, block] = corner
        if block.stop == size:
            break
        if careful:
            beside = torch.linalg.solve_triangular(corner, beside.mT, upper=True, left=False).mT
            upper[..., block, block.stop :] = beside
        else:
            roots.append(_root(corner))
            _product_into(upper[..., block, block.stop :], roots[-1].mT, beside)
    return [upper, *roots]


def inverse(upper: Tensor, *roots: Tensor) -> Tensor:
    """(UᵀU)⁻¹. `roots` are the inverses of U's first diagonal blocks, where they are known."""
    size = upper.shape[-1]
    blocks = row_blocks(size, upper)
    if len(blocks) == 1:
        if upper.is_cpu and (size <= 64 or upper.ndim == 2):  # a GPU would make the host wait
            return torch.cholesky_inverse(upper.mT).mT
        root = _root(upper)
        return root @ root.mT
    result = padded_empty(upper.shape, upper)
    for number, block in reversed(list(enumerate(blocks))):
        root = roots[number] if number < len(roots) else _root(upper[..., block, block])
        corner, rest = root @ root.mT, slice(block.stop, size)
        if block.stop < size:
            coupling = root.neg() @ upper[..., block, rest]
            beside = _product_into(result[..., block, rest], coupling, result[..., rest, rest].mT)
            result[..., rest, block] = beside.mT
            (corner.addmm_ if corner.ndim == 2 else corner.baddbmm_)(beside, coupling.mT)
        result[..., block, block] = corner
    return result
