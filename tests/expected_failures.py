"""ONNX's node cases that cannot pass, each with its reason."""

# Their expected values are draws from one generator, which the specification does not fix. Values
# could match by luck, so only types and shapes are compared, and the case counts as a failure.
RANDOM = {
    f"test_bernoulli{variant}{form}"
    for variant in ("", "_double", "_seed")
    for form in ("", "_expanded")
}

_BY_REASON = {
    "The expansion spells out log(1 + tiny), which rounds to 0, and the case allows no absolute "
    "error. onnx.reference fails it too. LogSoftmax itself passes.": [
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}"
        for dtype in ("float32", "float64")
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    ],
    "Where the exact result is 0, it expects the rounding noise of one float32 FFT, which is "
    "above the case's tolerance. ONNX Runtime fails it too.": [
        "test_dft_inverse",
        "test_dft_inverse_opset19",
    ],
    "It counts what ceil_mode adds beyond the pads in the divisor. Plait leaves that out, as "
    "ONNX Runtime does.": [
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ],
}

EXPECTED_FAILURES = {name: reason for reason, names in _BY_REASON.items() for name in names}
