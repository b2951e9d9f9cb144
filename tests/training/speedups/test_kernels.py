"""The compiled step's own kernels against torch's, on many shapes and without compiling a program."""

import ctypes
import functools
from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from exptrain.training.speedups.compiled import choice, library, thin_convolutions, thin_pooling

pytestmark = pytest.mark.skipif(not choice.HAS_RECENT_TORCH, reason="the compiled step needs torch 2.14")

aten = torch.ops.aten
DTYPES, FORMATS = (torch.float32, torch.float64), (torch.contiguous_format, torch.channels_last)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    library._compile_products(folder := tmp_path_factory.mktemp("products"))
    kernels = ctypes.CDLL(folder / "products.so")
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

    def call(name, first, second, *numbers):
        handles, result = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors([first, second]), ctypes.c_void_p()
        arguments = *(ctypes.c_void_p(unwrap(handle, None)) for handle in handles), *map(ctypes.c_int64, numbers)
        assert not kernels[f"aoti_torch_cpu_{name}"](*arguments, ctypes.byref(result))
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([wrap(result, None, None)])[0]

    return call


@given(st.tuples(st.integers(1, 20), st.integers(1, 300), st.integers(1, 150)), st.booleans(), st.booleans())
def test_small_products_are_torchs(kernel, sizes, is_transposed, is_double):
    (rows, depth, columns), dtype = sizes, torch.float64 if is_double else torch.float32
    left = torch.randn(2, depth, rows, dtype=dtype).mT if is_transposed else torch.randn(2, rows, depth, dtype=dtype)
    right = torch.randn(2, depth, columns + 3, dtype=dtype)[..., 3:]
    torch.testing.assert_close(
        kernel("small_product", left, right), left @ right, rtol=0, atol=1e-12 if is_double else 2e-4
    )


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


@given(
    st.sampled_from([13, 16, 30, 48, 64, 71]),
    pairs(1, 9),
    pairs(1, 7),
    pairs(1, 4),
    pairs(0, 4),
    st.sampled_from(DTYPES),
    st.sampled_from(FORMATS),
)
def test_thin_convolutions_are_torchs(kernel, samples, channels, sides, window, padding, dtype, order):
    assume(all(side + 2 * margin >= size for side, margin, size in zip(sides, padding, window, strict=True)))
    torch.manual_seed(0)
    images = torch.randn(samples, channels[1], *sides, dtype=dtype).contiguous(memory_format=order)
    weight, bias = torch.randn(*channels, *window, dtype=dtype), torch.randn(channels[0], dtype=dtype)
    settings = [1, 1], padding, [1, 1], False, [0, 0], 1
    gradient = torch.randn_like(functional.conv2d(images, weight, padding=padding))
    calls = {
        aten.convolution.default: (images, weight, bias, *settings),
        aten.convolution_backward.default: (gradient, images, weight, [len(bias)], *settings, [True] * 3),
    }
    with mock.patch.multiple(
        thin_convolutions,
        _convolve=functools.partial(kernel, "thin_convolution"),
        _weight_gradient=functools.partial(kernel, "thin_weight_gradient"),
    ):
        for theirs, arguments in calls.items():
            ours, tolerance = thin_convolutions.REPLACEMENTS[theirs], 1e-10 if dtype is torch.float64 else 2e-3
            torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=0, atol=tolerance)


@given(pairs(1, 3), pairs(1, 3), st.sampled_from(FORMATS))
def test_thin_pooling_is_torchs_also_among_equal_values_and_nan(window, windows, order):
    torch.manual_seed(0)
    sides = (size * count for size, count in zip(window, windows, strict=True))
    images = torch.randint(-1, 4, (15, 3, *sides)).double().sqrt().contiguous(memory_format=order)
    pool, backward = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default
    pooled, indices = pool(images, window)
    calls = {pool: (images, window), backward: (torch.randn_like(pooled), images, window, [], [0], [1], False, indices)}
    for theirs, arguments in calls.items():
        ours = thin_pooling.REPLACEMENTS[theirs](*arguments)
        torch.testing.assert_close(ours, theirs(*arguments), rtol=0, atol=0, equal_nan=True)
