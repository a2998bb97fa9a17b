"""The heads as the papers state them, in float64, sharing no code with edgevid."""

import itertools

import numpy as np


def weights_of(head):
    return {name: tensor.double().numpy() for name, tensor in head.state_dict().items()}


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def centre(x, channels):
    return np.hstack([x[:, :channels] - x[:, :channels].mean(axis=0), x[:, channels:]])


def relations(head, embeddings):
    """Concatenate each tuple. Three draws from C tuples give each the weight min(3, C) / C."""
    w, frames = weights_of(head), len(embeddings)
    x = centre(np.maximum(embeddings.astype(np.float64), 0), head.spec.centred)
    logits = 0
    for index, size in enumerate(range(frames, 1, -1) if head.spec.kind == "trn" else [frames]):
        tuples = list(itertools.combinations(range(frames), size))
        if (count := len(tuples)) > 256:
            tuples = [tuples[int((i + 0.5) * count / 256)] for i in range(256)]
        hidden = linear(w, f"scales.{index}.first", x[np.array(tuples)].reshape(len(tuples), -1))
        each = linear(w, f"scales.{index}.last", np.maximum(hidden, 0))
        logits = logits + each.sum(axis=0) * min(3, count) / len(tuples)
    return logits


def encoder(head, embeddings):
    w = weights_of(head)

    def norm(name, x):
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = centre(embeddings.astype(np.float64), head.spec.centred) + w["positions"]
    for layer in (f"layers.{index}" for index in range(head.spec.layers)):
        parts = np.hsplit(linear(w, f"{layer}.qkv", x), 3)
        mixed = []
        for q, k, v in zip(*(np.hsplit(part, head.spec.heads) for part in parts), strict=True):
            scores = q @ k.T / np.sqrt(q.shape[1])
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            mixed.append(scores / scores.sum(axis=1, keepdims=True) @ v)
        x = norm(f"{layer}.norm1", x + linear(w, f"{layer}.mix", np.hstack(mixed)))
        wide = np.maximum(linear(w, f"{layer}.expand", x), 0)
        x = norm(f"{layer}.norm2", x + linear(w, f"{layer}.reduce", wide))
    return linear(w, "classifier", x.mean(axis=0))
