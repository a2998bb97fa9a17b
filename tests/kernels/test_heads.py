"""The head kernels, and the torch heads, against the float64 formulas."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from edgevid.bundle import HeadSpec
from edgevid.kernels import fused_head, instruction_sets
from edgevid.models.network import build_head
from tests.kernels import reference
from tests.support import assert_close

sizes = st.sampled_from([1, 7, 33, 67])  # each leaves a tail at every vector width
shares = st.sampled_from([0, 0.4, 1])


def random_head(spec, frames, classes):
    torch.manual_seed(0)
    head = build_head(spec, 1, frames, classes).eval()
    with torch.no_grad():
        for parameter in head.parameters():
            if parameter.ndim == 1:  # layer norms start as the identity, which hides mistakes
                parameter += 0.3 * torch.randn_like(parameter)
    return head


def check(head, formula, spread=2):
    """Over two wraps of a ring, from a queue padded with its first frame."""
    frames, spec = head.frames, head.spec
    embeddings = np.random.default_rng(0).normal(0, spread, (2 * frames + 1, spec.width))
    embeddings = embeddings.astype(np.float32)
    steps = {0, frames // 2, 2 * frames}
    windows = {t: [max(t - age, 0) for age in reversed(range(frames))] for t in steps}
    expected = np.array([formula(head, embeddings[windows[t]]) for t in sorted(steps)])
    with torch.no_grad():
        batch = torch.from_numpy(embeddings[[windows[t] for t in sorted(steps)]])
        assert_close(head.combine(batch).numpy(), expected, 1e-4)

    for isa in instruction_sets():
        # bfloat16 keeps 8 bits of each weight.
        for half, tolerance in ((False, 1e-4), (True, 3e-2)):
            kernel = fused_head(spec, frames, head.kernel_weights(), half, isa)
            ring, actual = np.full((frames, kernel.slot_size), np.nan, np.float32), []
            for t, embedding in enumerate(embeddings):
                kernel.project(ring, t % frames, embedding)
                if t in steps:
                    actual.append(kernel.predict(ring, [index % frames for index in windows[t]]))
            assert_close(np.array(actual), expected, tolerance)


@given(
    kind=st.sampled_from(["trn", "trn-single"]),
    frames=st.integers(2, 12),
    width=sizes,
    hidden=sizes,
    classes=st.sampled_from([3, 33]),
    centred=shares,
)
@example(kind="trn", frames=8, width=256, hidden=256, classes=174, centred=0.5)
def test_relations_equal_an_mlp_on_concatenated_tuples(
    kind, frames, width, hidden, classes, centred
):
    spec = HeadSpec(kind, width, hidden, centred=int(width * centred))
    check(random_head(spec, frames, classes), reference.relations)


@given(
    frames=st.integers(1, 35),
    heads=st.integers(1, 5),
    size=st.sampled_from([3, 8, 13]),
    hidden=sizes,
    layers=st.integers(1, 3),
    centred=shares,
)
@example(frames=20, heads=8, size=16, hidden=256, layers=1, centred=0.5)
@example(frames=20, heads=16, size=8, hidden=256, layers=2, centred=0)
def test_ret_equals_a_plain_transformer_encoder(frames, heads, size, hidden, layers, centred):
    width = heads * size
    spec = HeadSpec("ret", width, hidden, layers, heads, centred=int(width * centred))
    check(random_head(spec, frames, 5), reference.encoder)


def test_attention_survives_scores_that_would_overflow():
    head = random_head(HeadSpec("ret", 32, 16, heads=2), 9, 3)
    kernel = fused_head(head.spec, 9, head.kernel_weights(), False)
    ring = np.zeros((9, kernel.slot_size), np.float32)
    embeddings = np.random.default_rng(0).normal(0, 100, (9, 32)).astype(np.float32)
    for slot, embedding in enumerate(embeddings):
        kernel.project(ring, slot, embedding)
    assert_close(kernel.predict(ring, range(9)), reference.encoder(head, embeddings))


def test_evaluation_is_the_mean_of_trainings_random_draws():
    head = random_head(HeadSpec("trn", 8, 8), 5, 3)
    x = 3 * torch.randn(1, 5, 8)
    with torch.no_grad():
        expected = head.combine(x)
        draws = torch.cat([head.train().combine(x) for _ in range(1500)])
    assert draws.std(dim=0).min() > 0.01
    assert ((draws.mean(dim=0) - expected).abs() < 4 * draws.std(dim=0) / 1500**0.5).all()


def test_the_binding_refuses_what_would_read_out_of_bounds():
    head = random_head(HeadSpec("trn", 8, 8), 3, 2)
    weights = head.kernel_weights()
    kernel = fused_head(head.spec, 3, weights, False)
    ring = np.zeros((3, kernel.slot_size), np.float32)
    kernel.project(ring, 2, np.zeros(8, np.float32))
    assert kernel.predict(ring, [0, 1, 2]).shape == (2,)

    def create_head(changed_weights):
        return fused_head(head.spec, 3, weights | changed_weights, False)

    for expected_cause, call in (
        ("outside the ring", lambda: kernel.project(ring, 3, np.zeros(8, np.float32))),
        ("wrong width", lambda: kernel.project(ring, 0, np.zeros(7, np.float32))),
        ("outside the ring", lambda: kernel.predict(ring, [0, 1, -1])),
        ("wrong number of frames", lambda: kernel.predict(ring, [0, 1])),
        ("slot_size", lambda: kernel.predict(ring[:, :-32].copy(), [0, 1, 2])),
        ("leaves the window", lambda: create_head({"tuples.1": np.array([[0, 3]])})),
        ("first layer", lambda: create_head({"first": weights["first"][1:]})),
    ):
        with pytest.raises(ValueError, match=expected_cause):
            call()
