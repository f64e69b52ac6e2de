"""Tell an export from a compilation. Importing this loads the compiler, which takes seconds."""

import torch
from torch._dynamo import symbolic_convert


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Dynamo runs this as it is, so it sees the true state and not Dynamo's own constants."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is not None and tracer.export:
        return True
    # torch 2.6 has no flag for exports, but only they set its flag for compiling.
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler._is_compiling_flag)
