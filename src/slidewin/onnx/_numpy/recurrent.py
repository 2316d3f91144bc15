"""RNN, GRU and LSTM layers, with the lengths, clipping and activations that the reference implementation ignores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from slidewin.onnx._graph import Array, Node, Value

Activation = Callable[[Array], Array]

_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1,)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(x), x), (1,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1, 0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: (alpha * x + beta).clip(0, 1), (0.2, 0.5)),
}
"""Each has the defaults of its alpha and its beta, as far as it takes those."""
_USUAL = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


class _Cell(NamedTuple):
    """A cell holds the parameters of one direction. Its steps take the input's share of the gates, and the state."""

    recurrence: Array
    bias: Array
    """It goes with the recurrence."""
    peepholes: Array
    activations: Sequence[Activation]
    clip: Activation
    is_variant: bool
    """Whether a GRU resets after its product, or an LSTM's input gate also decides what it forgets."""

    def rnn(self, given: Array, hidden: Array) -> tuple[Array]:
        return (self.activations[0](self.clip(given + hidden @ self.recurrence + self.bias)),)

    def gru(self, given: Array, hidden: Array) -> tuple[Array]:
        (gate, candidate), size = self.activations, hidden.shape[1]
        recurring = hidden @ self.recurrence + self.bias
        gates = gate(self.clip(given[:, :-size] + recurring[:, :-size]))
        update, reset = gates[:, :size], gates[:, size:]
        if self.is_variant:
            past = reset * recurring[:, -size:]
        else:
            past = (reset * hidden) @ self.recurrence[:, -size:] + self.bias[-size:]
        return ((1 - update) * candidate(self.clip(given[:, -size:] + past)) + update * hidden,)

    def lstm(self, given: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        (gate, candidate, output), (into, out, forget) = self.activations, self.peepholes
        i, o, f, c = (given + hidden @ self.recurrence + self.bias).reshape(len(cell), 4, cell.shape[1]).swapaxes(0, 1)
        taken = gate(self.clip(i + into * cell))
        kept = 1 - taken if self.is_variant else gate(self.clip(f + forget * cell))
        cell = kept * cell + taken * candidate(self.clip(c))
        return gate(self.clip(o + out * cell)) * output(cell), cell


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    given = iter(alphas), iter(betas)
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *map(next, given, defaults))


def _layer(
    node: Node,
    x: Array,
    weights: Array,
    recurrences: Array,
    biases: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    usual, dtype, real = _USUAL[node.operator], x.dtype, np.promote_types(x.dtype, np.float32)
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = (x.swapaxes(0, 1) if layout else x).astype(real, copy=False)
    (steps, batch, _), (directions, gates, size) = x.shape, recurrences.shape
    if directions != len(reversals) or weights.shape != (directions, gates, x.shape[2]):
        raise ValueError(f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")

    def or_zeros(array: Array | None, *shape: int) -> Array:
        return np.zeros(shape, real) if array is None else array.astype(real).reshape(shape)

    initial = [initial_h, initial_c][: 2 if node.operator == "LSTM" else 1]
    states = [or_zeros(s.swapaxes(0, 1) if layout and s is not None else s, directions, batch, size) for s in initial]
    biases, peepholes = or_zeros(biases, directions, 2, gates), or_zeros(peepholes, directions, 3, size)
    functions = list(_activations(activations or usual * directions, activation_alpha, activation_beta))
    clipped: Activation = (lambda x: x) if clip is None else (lambda x: x.clip(-clip, clip))
    y = np.zeros((steps, directions, batch, size), real)
    for side, is_reversed in enumerate(reversals):
        own = functions[side * len(usual) :][: len(usual)]
        recurrence, is_variant = recurrences[side].T.astype(real, copy=False), bool(input_forget or linear_before_reset)
        cell = _Cell(recurrence, biases[side, 1], peepholes[side], own, clipped, is_variant)
        given = np.tensordot(x, weights[side].astype(real, copy=False), (2, 1)) + biases[side, 0]
        advance = getattr(cell, node.operator.lower())
        for step in range(steps)[:: -1 if is_reversed else 1]:
            running = slice(None) if lengths is None else step < lengths
            for state, new in zip(states, advance(given[step], *[state[side] for state in states]), strict=True):
                state[side, running] = new[running]
            y[step, side, running] = states[0][side, running]
    results = (y.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in states]) if layout else (y, *states)
    return tuple([each.astype(dtype, copy=False) for each in results])


def _quantised_lstm(node: Node, x: Array, *inputs: Value, **attributes: Value) -> tuple[Array, ...]:
    """ONNX Runtime's quantiser writes this. The weights are transposed, and their scales and zero points come last."""

    def real(matrices: Array, scale: Array, zero: Array) -> Array:
        shape = len(matrices), 1, -1
        return ((matrices.astype(np.float32) - zero.reshape(shape)) * scale.reshape(shape)).swapaxes(1, 2)

    weights, recurrences, *others, weight_scale, weight_zero, recurrence_scale, recurrence_zero = inputs
    matrices = real(weights, weight_scale, weight_zero), real(recurrences, recurrence_scale, recurrence_zero)
    return _layer(replace(node, operator="LSTM"), x, *matrices, *others, **attributes)


LINES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(_USUAL, _layer),
    "com.microsoft.DynamicQuantizeLSTM": _quantised_lstm,
}
