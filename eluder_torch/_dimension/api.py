"""The eluder dimension of any function class, as a bracket."""

from .._domain.box import Box
from .._util.checks import TensorLike, as_count, as_number, require_choice
from .._util.clock import Clock
from .._util.errors import Message
from .._util.memory import limited
from .._util.modes import detached
from .._util.seeds import make_generator
from .function_class import FunctionClass, require_domain
from .result import EluderDimension
from .searches.findings import EFFORTS, Effort, Search


@detached
def eluder_dimension(
    function_class: FunctionClass,
    domain: TensorLike | Box | None = None,
    *,
    epsilon: float,
    effort: Effort = "default",
    restarts: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
    memory_limit: float | None = None,
) -> EluderDimension:
    """Bracket the length of the longest sequence of points, each ε-independent of those before.

    A point is ε-independent of x₁, …, xₙ if two functions of the class have Σ ‖f(xᵢ) − g(xᵢ)‖² ≤
    ε², yet differ by more than ε at the point.

    The lower end is a sequence with witnesses, and the upper a certificate. A bracket on a pool
    says nothing about the region that the pool was drawn from: for that, pass a `Box`.

    Args:
        function_class: An `RKHSBall`, `FiniteClass`, `LinearClass`, `QuadraticClass`,
            `GeneralizedLinearClass` or `NetworkClass`, or your own `FunctionClass`.
        domain: Candidates, shape (N, d), or a `Box`. A `FiniteClass` brings its own, so takes None.
        epsilon: The scale below which two functions count as agreeing.
        effort: "quick", "default" or "thorough". Each proves both ends, and begins with the work
            of the one before. On explicit features, quick is tens of times faster than the default.
        restarts: How many more sequences to grow. For an RKHS, linear or quadratic class the
            default scales with the effort and the problem's size; for others it is 0, or 4 at
            thorough effort. A `FiniteClass` takes none.
        seed: Seeds this call's own generator.
        time_limit: Seconds after which a looser bracket is returned.
        progress: Whether to show a progress bar. By default, on a terminal.
        memory_limit: Bytes that the search may allocate, for an `RKHSBall`, `LinearClass` or
            `QuadraticClass` on candidates. A low limit can give a looser bracket.

    Returns:
        The bracket, with its sequence and witnesses.

    Examples:
        >>> found = et.eluder_dimension(et.RKHSBall(), [[1.0], [0.5], [0.1]], epsilon=0.5)
        >>> found.lower, found.upper, found.indices.tolist(), found.verify()
        (2, 2, [1, 0], True)
        >>> et.eluder_dimension(et.RKHSBall(), torch.eye(4), epsilon=0.5, effort="quick").saturated
        True
    """
    clock, generator = Clock(time_limit, progress), make_generator(seed)
    require_domain(function_class, domain)
    epsilon = as_number(epsilon, "epsilon")
    require_choice(effort, "effort", EFFORTS)
    restarts = None if restarts is None else as_count(restarts, "restarts")
    if restarts and function_class._own_points is not None:
        raise ValueError(
            Message(
                "`restarts` would change nothing, since a FiniteClass is searched exhaustively. "
                "Drop it, or raise `effort`."
            )
        )
    on_box = isinstance(domain, Box)
    if memory_limit is not None and (on_box or not function_class._KEEPS_MEMORY_LIMIT):
        raise ValueError(
            Message(
                "`memory_limit` needs candidates, and an RKHSBall, LinearClass or QuadraticClass. "
                "Drop it."
            )
        )
    with limited(memory_limit):
        search = Search(epsilon, restarts, generator, clock, effort)
        found = function_class._bracket(domain, search)
    certificate, upper = min(found.uppers.items(), key=lambda named: named[1])
    return EluderDimension(
        lower=len(found.points),
        upper=upper,
        timed_out=clock.timed_out,
        points=found.points,
        indices=None if on_box else found.indices,
        witness=found.witness,
        function_class=function_class,
        epsilon=epsilon,
        epsilon_used=found.larger_epsilon or epsilon,
        certificate=certificate,
        capped_by_pool=certificate == "pool size" and upper > 0,
        theorem_lower=found.theorem_lower,
        theorem_upper=found.uppers.get("Theorem 3.1"),
    )
