"""The memory limits of the reference."""

from onnx_matrix.oracles import exact


def test_noise_is_refined_only_if_the_samples_fit_in_half_of_the_memory(monkeypatch):
    byte_count = 1 << 20
    # 32 samples and 16 exact runs, which ties double.
    required_bytes = 2 * (32 + 16) * byte_count
    monkeypatch.setattr(exact, "_get_cached_memory_limit", lambda: 2 * required_bytes)
    assert exact.can_refine_noise(byte_count)
    assert not exact.can_refine_noise(byte_count + 1)
