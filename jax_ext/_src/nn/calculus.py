"""Gives a formula derivatives of its own, where differentiating it would lose digits."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_ext._src import jaxprs
from jax_ext._src.arrays import add_all

Formula = Callable[..., jax.Array]
Tangent = jax.Array | SymbolicZero
Tree = TypeVar("Tree")

# Some formulas use tricks with bits or control flow, which only speed up XLA's code. While this is
# true, they are traced beside plain ones, for which the cell compiler has instructions.
with_plain_formulas = jax.make_user_context(False)


def traced_beside(
  plain: Callable[..., Tree],
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
  """Gives a fast formula a plain one with the same arguments."""

  def decorate(fast: Callable[..., Tree]) -> Callable[..., Tree]:
    @functools.wraps(fast)
    def formula(*arguments: object) -> Tree:
      if not with_plain_formulas.value:
        return fast(*arguments)
      with with_plain_formulas(False):
        return jax.tree.map(jaxprs.either, fast(*arguments), plain(*arguments))

    return formula

  return decorate


def with_derivatives(*partials: Formula) -> Callable[[Formula], Formula]:
  """Attaches a partial derivative for each argument. JAX differentiates those for higher orders."""

  def decorate(formula: Formula) -> Formula:
    function = jax.custom_jvp(formula)

    def jvp(
      primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> tuple[jax.Array, jax.Array]:
      terms = [
        tangent * partial(*primals)
        for partial, tangent in zip(partials, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
      ]
      return function(*primals), add_all(terms)

    function.defjvp(jvp, symbolic_zeros=True)
    return function

  return decorate


def with_unit_slope(formula: Formula) -> Formula:
  """For a guard, through which the first argument's tangent passes. The others have none."""
  function = jax.custom_jvp(formula)
  function.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
  return function


def on_complex(textbook: Formula) -> Callable[[Formula], Formula]:
  """Uses `textbook` for complex input, which has no sign to branch on."""

  def decorate(real: Formula) -> Formula:
    def formula(*arrays: jax.Array) -> jax.Array:
      return (textbook if jnp.iscomplexobj(arrays[0]) else real)(*arrays)

    formula.__name__ = real.__name__
    return formula

  return decorate


def partial_jvp(
  function: Callable[[dict[str, jax.Array]], Tree],
  arrays: dict[str, jax.Array],
  tangents: dict[str, jax.Array],
) -> tuple[Tree, Tree]:
  """As `jax.jvp`, but the arrays that have no tangent are held fixed."""
  varied = {name: arrays[name] for name in tangents}
  return jax.jvp(lambda varied: function(arrays | varied), (varied,), (tangents,))


def if_needed(needed: jax.Array, change: Callable[[Tree], Tree], value: Tree) -> Tree:
  """Changes a value that has no derivative. Under `vmap`, `cond` would always run the change."""

  def once(state: tuple[jax.Array, Tree]) -> tuple[jax.Array, Tree]:
    return jnp.zeros_like(state[0]), change(state[1])

  return jax.lax.while_loop(lambda state: state[0], once, (needed, value))[1]


def careful_unless(accurate: jax.Array, quick: Tree, careful: Callable[[], Tree]) -> Tree:
  """`quick` where it is accurate. `careful` runs only if some of it is not."""

  def chosen(quick: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, accurate), quick, careful())

  return if_needed(~accurate.all(), chosen, quick)


def on_cpu(branching: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
  """On an accelerator, waiting for a test's result costs more than the work that it saves."""
  either = functools.partial(jax.lax.platform_dependent, cpu=branching, default=otherwise)
  return traced_beside(otherwise)(either)()


def at_least(x: jax.Array, bound: float) -> jax.Array:
  """Cheaper than `maximum`, and keeps NaN too."""
  return jnp.where(x < bound, bound, x)


def at_most(x: jax.Array, bound: jax.Array | float) -> jax.Array:
  return jnp.where(x > bound, bound, x)


def within(x: jax.Array, bound: float) -> jax.Array:
  return at_most(at_least(x, -bound), bound)
