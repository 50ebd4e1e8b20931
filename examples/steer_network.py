"""Train a recurrent network of 16,512 weights until its leading exponents have chosen values.

python examples/steer_network.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import lyapjax as lj

SIZE = 128
LAYER = nn.Dense(SIZE, kernel_init=nn.initializers.normal(3.5 / SIZE**0.5))


def build_network(weights, x0):
    return lj.Map(lambda t, x, p: jnp.tanh(LAYER.apply(p, x)), weights, x0)


def compute_loss(weights, x0, target):
    """Return a surrogate loss whose gradient approximates that of the squared residual.

    The residual comes from a long run, whose own gradient grows exponentially. Short runs from its
    states give the descent direction. They are biased, but the zero of the residual is unaffected.
    """

    def compute_exponents(weights, x, **lengths):
        return lj.local_exponents(build_network(weights, x), k=len(target), **lengths)

    def run_short_orbit(x):
        return compute_exponents(weights, x, transient=4, duration=6, interval=6).exponents

    fixed_weights = jax.lax.stop_gradient(weights)
    long_run = compute_exponents(fixed_weights, x0, transient=60, duration=320, interval=20)
    residual = long_run.exponents.mean(axis=0) - target
    short_exponents = jax.vmap(run_short_orbit)(long_run.states).mean(axis=(0, 1))
    return residual @ short_exponents, long_run.states[-1]


def train(target=(0.2, 0.18, 0.16), steps=400, seed=0):
    """Return the trained weights. A `target` such as (-0.1, -0.2, -0.3) suppresses chaos."""
    target, x = jnp.array(target), jax.random.normal(jax.random.key(seed + 1), (SIZE,))
    weights = LAYER.init(jax.random.key(seed), x)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    @jax.jit
    def update_weights(weights, optimizer_state, x):
        gradient, x = jax.grad(compute_loss, has_aux=True)(weights, x, target)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state, x

    print("Before:", lj.spectrum(build_network(weights, x), k=len(target), duration=20_000))
    optimizer_state = optimizer.init(weights)
    for _ in range(steps):
        weights, optimizer_state, x = update_weights(weights, optimizer_state, x)
    print("After:", lj.spectrum(build_network(weights, x), k=len(target), duration=20_000))
    return weights


if __name__ == "__main__":
    train()
