"""What a kernel computes for each element of a grid of rows and columns.

These descriptions name no buffer and no run-time size, so a model's repeated layers share their kernels.
"""

from typing import NamedTuple, TypeAlias

from asyncflow.ir import DType


class Argument(NamedTuple):
    """An address or a size that the kernel is given at launch."""

    slot: int


Number: TypeAlias = int | Argument


class Access(NamedTuple):
    """Where an array's element is, for a row and a column. Strides count elements."""

    start: Argument
    dtype: DType
    # The row's number splits into these (size, stride) axes, outermost first. The first size is unused.
    rows: tuple[tuple[Number, Number], ...]
    step: Number  # From one column to the next.
    window: tuple[Number, ...] = ()  # Strides along the axes that a fold or a product runs over.


class Term(NamedTuple):
    """One value. `op` is an elementwise op's name, or one of these:

    - `literal`: the element whose bytes are `detail`.
    - `load`: the element of the access.
    - `position`: the access's own offset, as a number.
    - `index`: its operand as an offset along an axis of (size, stride) `sizes`. Fails if out of range.
    - `pick`: the element of the access, moved on by its operand.
    - `require`: fails unless its operand is true.
    - `fold`: the access, or the product of two, combined by `detail` over a window of `sizes`.
    - `reduce`: its operand combined by `detail` along the row.
    - `product`: the element of the matrix product that the kernel computes.
    - `store`, `store_row`: writes its operand to the access, for each element or once for the row.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()  # Earlier terms.
    accesses: tuple[Access, ...] = ()
    sizes: tuple[Number, ...] = ()
    detail: str | bytes = ""


class Schedule(NamedTuple):
    """When each term is computed. A row is swept once for each reduction that another one needs."""

    varies: list[bool]  # Along the row. Other terms are computed once for it.
    sweep: list[int]  # The first sweep in which its operands are known.
    kept: list[int]  # The terms that later sweeps read back from scratch space.


def schedule(terms: tuple[Term, ...]) -> Schedule:
    varies: list[bool] = []
    sweep: list[int] = []
    kept: dict[int, None] = {}
    for term in terms:
        own = term.op in ("product", "store") or any(access.step != 0 for access in term.accesses)
        varies.append(term.op != "reduce" and (own or any(varies[at] for at in term.operands)))
        first = max((sweep[at] for at in term.operands), default=0)
        sweep.append(first + (term.op == "reduce"))
        for at in term.operands:
            if varies[at] and sweep[at] < first and terms[at].op not in ("load", "position"):
                kept[at] = None
    return Schedule(varies, sweep, list(kept))
