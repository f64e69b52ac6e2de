"""A process's own limit counts as much as the machine's memory."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource, psutil, torch, eluder_torch as et

x, kernel = torch.rand(12_000, 2, dtype=torch.float64), et.kernels.RBF(0.3)
calls = [
    lambda x: et.information_gain(x, kernel=kernel, noise=0.1),
    lambda x: et.width(x[:1], kernel=kernel, given=x, epsilon=0.5),
    lambda x: et.Posterior(kernel, noise=0.1).add(x),
    lambda x: et.Posterior(kernel, noise=0.1).covariance(x),
]
for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
    before = resource.getrlimit(kind)
    for call in calls:
        call(x[:50])
    for room in 1e9, 2e9:  # one matrix takes 1.15e9 bytes
        used = getattr(psutil.Process().memory_info(), field)
        resource.setrlimit(kind, (used + int(room), before[1]))
        for call in calls:
            call(x[:50])
            try:
                call(x)
            except et.MemoryLimitError:
                print("refused")
    resource.setrlimit(kind, before)

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
greedy = et.kernels.Transformed(lambda x: x.repeat(1, 10**7))  # which no estimate foresees
for call in et.InformationGain(greedy, noise=0.1), et.Posterior(greedy, noise=0.1).add:
    try:
        call(x[:50])
    except et.MemoryLimitError:
        print("refused")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_an_oversized_request_under_ulimit_is_refused():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 18, done.stderr
