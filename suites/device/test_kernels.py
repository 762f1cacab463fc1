"""The device's basic kernels, against float64 on the host."""

import pytest

from vhil import deferred_imports

with deferred_imports():
    from . import workloads

# Times the error of the same definition worked on the host in the same dtype.
# In float32 the order of a long sum, which a kernel may choose, outweighs the final rounding.
NOISE_MULTIPLE = {"float32": 32, "bfloat16": 4, "float16": 4}


@pytest.mark.premerge
@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        pytest.param("bfloat16", marks=pytest.mark.needs("bfloat16")),
        pytest.param("float16", marks=pytest.mark.needs("float16")),
    ],
)
@pytest.mark.parametrize("kernel", ["matmul", "softmax", "top_k", "attention"])
def test_kernel_matches_float64(on_device, record, seed, kernel, dtype):
    error, noise = on_device(workloads.kernel_error, kernel, dtype, seed)

    limit = NOISE_MULTIPLE[dtype] * noise
    record.measure("kernel_error", error, limit=limit)
    assert error <= limit, f"{kernel} in {dtype} is off by {error:.3g}, over the limit {limit:.3g}"
