"""The workloads in JAX, as its users write them: one jitted step that gathers its batch and donates its state.

python -m benchmarks.jax_peer lenet STEPS DEVICES
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.peers import BATCH_SIZE
from benchmarks.workloads import WORKLOADS

Weights = dict[str, Array]
_SAMPLES, _WARM_UP_STEPS = 60_000, 20
_MOST_IN_FLIGHT = 16  # With more steps queued, the all-reduce between two devices can deadlock.


def dense(weights: Weights, name: str, values: Array) -> Array:
    return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def perceptron(weights: Weights, values: Array, names: tuple[str, ...] = ("first", "second", "output")) -> Array:
    values = values.reshape(len(values), -1)
    for name in names[:-1]:
        values = jax.nn.relu(dense(weights, name, values))
    return dense(weights, names[-1], values)


def convolved(weights: Weights, images: Array, names: tuple[str, ...], padding: str) -> Array:
    for name in names:
        order = "NHWC", "HWIO", "NHWC"
        maps = jax.lax.conv_general_dilated(images, weights[f"{name}.weight"], (1, 1), padding, None, None, order)
        count, height, width, depth = maps.shape
        windows = jax.nn.relu(maps + weights[f"{name}.bias"]).reshape(count, height // 2, 2, width // 2, 2, depth)
        images = windows.max((2, 4))
    return images


def transformer(weights: Weights, images: Array) -> Array:
    def normalised(name: str, values: Array) -> Array:
        return jax.nn.standardize(values, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    tokens = dense(weights, "embedding", images[..., 0]) + weights["position"]
    for block in ("blocks.0", "blocks.1"):
        projected = dense(weights, f"{block}.self_attn.in_proj", tokens)
        heads = (part.reshape(*tokens.shape[:2], 2, -1) for part in jnp.split(projected, 3, -1))
        attended = jax.nn.dot_product_attention(*heads).reshape(tokens.shape)
        tokens = normalised(f"{block}.norm1", tokens + dense(weights, f"{block}.self_attn.out_proj", attended))
        hidden = jax.nn.relu(dense(weights, f"{block}.linear1", tokens))
        tokens = normalised(f"{block}.norm2", tokens + dense(weights, f"{block}.linear2", hidden))
    return dense(weights, "output", tokens.mean(1))


MODELS: dict[str, Callable[[Weights, Array], Array]] = {
    "tiny": perceptron,
    "mlp": lambda weights, x: perceptron(weights, x, ("1", "3", "5")),
    "lenet": lambda weights, x: perceptron(
        weights, convolved(weights, x, ("convolutions.0", "convolutions.1"), "VALID")
    ),
    "cnn": lambda weights, x: perceptron(weights, convolved(weights, x, ("0", "3"), "SAME"), ("7", "9")),
    "transformer": transformer,
}


def first_weights(name: str) -> dict[str, np.ndarray]:
    """Those of the PyTorch model, with the axes in JAX's order."""
    named = WORKLOADS[name].model().state_dict().items()
    return {key.replace("proj_", "proj."): np.ascontiguousarray(tensor.numpy().T) for key, tensor in named}


def samples_per_s(name: str, steps: int, devices: int) -> float:
    """One device uses XLA's threads, and two share out each batch."""
    jax.config.update("jax_num_cpu_devices", devices)
    mesh, optimizer = Mesh(jax.devices("cpu"), "batch"), optax.sgd(0.02, momentum=0.9)
    inputs, labels = (tensor.numpy() for tensor in WORKLOADS[name].preloaded(_SAMPLES).tensors)
    inputs = np.moveaxis(inputs, 1, -1) if inputs.ndim == 4 else inputs
    weights = first_weights(name) | ({"position": np.zeros((28, 32), np.float32)} if name == "transformer" else {})
    everything = (weights, optimizer.init(weights)), inputs, labels.astype(np.int32)
    state, inputs, labels = jax.device_put(everything, NamedSharding(mesh, PartitionSpec()))

    def loss_of(weights: Weights, inputs: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(MODELS[name](weights, inputs), labels).mean()

    def step(state: Any, inputs: Array, labels: Array, rows: Array) -> tuple[Any, Array]:
        rows = jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, PartitionSpec("batch")))
        loss, gradients = jax.value_and_grad(loss_of)(state[0], inputs[rows], labels[rows])
        changes, momenta = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), momenta), loss

    jitted, generator = jax.jit(step, donate_argnums=0), np.random.default_rng(0)
    orders = (generator.permutation(_SAMPLES)[_SAMPLES % BATCH_SIZE :].astype(np.int32) for _ in itertools.count())
    batches = (rows for order in orders for rows in order.reshape(-1, BATCH_SIZE))
    for number, rows in enumerate(list(itertools.islice(batches, _WARM_UP_STEPS + steps))):
        if number == _WARM_UP_STEPS:
            jax.block_until_ready(state)
            began = time.perf_counter()
        state, loss = jitted(state, inputs, labels, rows)
        if devices > 1 and number % _MOST_IN_FLIGHT == 0:
            loss.block_until_ready()
    jax.block_until_ready(state)
    return steps * BATCH_SIZE / (time.perf_counter() - began)


if __name__ == "__main__":
    print(samples_per_s(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
