"""`Algorithm`, which is FedAvg, and what its methods receive and return."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from fedtrain.bridge import Weights, tf

# Tensors in tuples, lists and dicts, nested to any depth. The algorithm chooses the structure.
Nest: TypeAlias = Any
LossAt: TypeAlias = "Callable[[Sequence[tf.Tensor]], tf.Tensor]"
GradientsAt: TypeAlias = "Callable[[Sequence[tf.Tensor]], Weights]"


class OutputsAt(Protocol):
    def __call__(self, weights: Sequence[tf.Tensor], layer: str | None = None) -> tf.Tensor: ...


@dataclasses.dataclass(frozen=True)
class Client:
    """A client in a round. Each number but `number` and `seed` is a float32 scalar tensor.

    Attributes:
      global_weights: the weights that the server sent.
      shared: what `init_server` or the last `advance` returned.
      state: what `init_client`, or this client's last `step_state` or `report`, returned.
      number: which client it is, from 0, as an int32.
      seed: a seed for `tf.random.stateless_*`, which follows from --seed, the round, the client
        and the step.
      size: its number of training examples.
      weight: its weight in the server's means, by --weighting.
      round: the round's number, from 1.
      step: the step's number, from 0. In `report` it equals `steps`.
      steps: how many steps it takes in this round.
      mu: the strength of FedProx's term, or 0 under FedAvg.
      momentum: the factor of --optimizer=momentum, or 0 under another optimiser.
      initial_loss: `mean_loss` at the global weights.
      mean_loss: gives the mean loss over all its examples under some weights. That takes a pass
        over the examples, which is made only for an algorithm that uses the result.
      mean_gradients: gives the gradients of that loss.
    """

    global_weights: Weights
    shared: Nest
    state: Nest
    number: tf.Tensor
    seed: tf.Tensor
    size: tf.Tensor
    weight: tf.Tensor
    round: tf.Tensor
    step: tf.Tensor
    steps: tf.Tensor
    learning_rate: tf.Tensor
    mu: tf.Tensor
    momentum: tf.Tensor
    initial_loss: tf.Tensor
    mean_loss: LossAt
    mean_gradients: GradientsAt


@dataclasses.dataclass(frozen=True)
class SteppingClient(Client):
    """A client during one of its steps."""

    batch: Batch


@dataclasses.dataclass(frozen=True)
class ReportingClient(Client):
    """A client after its last step.

    Attributes:
      loss: the mean loss over the examples of this round's steps.
    """

    loss: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Batch:
    """One step's examples, without padding.

    Attributes:
      x: the model's input, which is a dict if it has several.
      y: class indices, or targets as the model is trained on them.
      outputs: the model's outputs under the weights from which the step starts.
      call: gives the outputs under other weights, or with `layer` those of a hidden layer.
      loss: gives the batch's mean loss under other weights.
      gradients: gives the gradients of that loss.
      step_gradients: gives those after the stability guard, clipping and weight decay, as an
        optimiser would get them.
    """

    x: Nest
    y: tf.Tensor
    outputs: tf.Tensor
    call: OutputsAt
    loss: LossAt
    gradients: GradientsAt
    step_gradients: GradientsAt


@dataclasses.dataclass(frozen=True)
class Server:
    """The server at the end of a round.

    Attributes:
      weights: the global weights from which the round started.
      round: the round's number, from 1.
      seed: a seed for `tf.random.stateless_*`, which follows from --seed and the round.
      loss: the mean loss over all the examples of the round's steps.
      extra: the weighted mean of the reports' extras.
      share: the reporting clients' part of all clients' weight, by --weighting.
    """

    weights: Weights
    shared: Nest
    round: tf.Tensor
    seed: tf.Tensor
    loss: tf.Tensor
    mu: tf.Tensor
    extra: Nest
    share: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Report:
    """What a client sends and keeps at the end of its round. A field left out stays as it was.

    Attributes:
      state: what stays with the client, in the structure that `init_client` gave.
      extra: what else goes to the server, which takes the weighted mean.
      weight: a weight that replaces `client.weight` in both means.
      logs: scalars by name, whose means over the clients go into the round's record.
      bytes_up: how many bytes the client would really send, if it compresses its report.
    """

    update: Sequence[tf.Tensor]
    state: Nest = None
    extra: Nest = None
    weight: tf.Tensor | float | None = None
    logs: Mapping[str, tf.Tensor | float] | None = None
    bytes_up: tf.Tensor | float | None = None


class Algorithm:
    """FedAvg (McMahan et al., 2017). A subclass overrides what differs.

    Weights, gradients and updates are tuples with a tensor for each trainable variable, and a
    method may return a list. An update is the local weights minus those of `start`.

    All methods but `sample` are pure TensorFlow functions. They are traced into a graph and not
    called again, so whatever must last belongs in `shared` or in a client's `state`.
    """

    def init_server(self, weights: Weights) -> Nest:
        """Returns the first `shared`, which goes to every client with the weights."""
        return ()

    def init_client(self, weights: Weights) -> Nest:
        """Returns every client's first `state`, from the weights with which the run starts."""
        return ()

    def sample(
        self, round: int, sizes: np.ndarray, count: int, rng: np.random.Generator
    ) -> Sequence[int] | np.ndarray:
        """Returns the numbers of the clients that take part in a round.

        Args:
          round: counted from 1.
          sizes: each client's number of training examples.
          count: --clients_per_round.
          rng: depends on the seed and the round alone, so that a resumed run draws the same.
        """
        return rng.choice(len(sizes), count, replace=False)

    def start(self, client: Client) -> Sequence[tf.Tensor]:
        """Returns the weights from which a client trains."""
        return client.global_weights

    def penalty(self, batch: Batch, weights: Weights, client: SteppingClient) -> tf.Tensor | float:
        """Returns a scalar that is added to the batch's mean loss."""
        return 0.0

    def gradients(
        self, gradients: Weights, weights: Weights, client: SteppingClient
    ) -> Sequence[tf.Tensor]:
        """Returns what the client's optimiser gets. Clipping, decay and FedProx come before it."""
        return gradients

    def step_state(self, weights: Weights, client: SteppingClient) -> Nest:
        """Returns the client's `state` after a step that has led to `weights`."""
        return client.state

    def report(self, update: Weights, client: ReportingClient) -> Report:
        """Returns the client's report. `update` has been through --fault and --update_clip_norm."""
        return Report(update)

    def advance(self, update: Weights, server: Server) -> tuple[Sequence[tf.Tensor], Nest]:
        """Returns the update for the server's optimiser, and the new `shared`."""
        return update, server.shared

    def personal(self, client: Client) -> Sequence[tf.Tensor]:
        """Returns the weights with which a client is validated and tested."""
        return client.global_weights

    def client_optimizers(self, proximal: bool) -> tuple[str, ...] | None:
        """Returns the choices of --optimizer for which the algorithm is defined, or None for all.

        `proximal` says whether the run has FedProx's term.
        """
        return None
