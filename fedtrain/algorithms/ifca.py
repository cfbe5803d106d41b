"""IFCA (Ghosh et al., "An Efficient Framework for Clustered Federated Learning", 2020)."""

from fedtrain.algorithms.base import Algorithm, Client, Report, ReportingClient, Server
from fedtrain.bridge import Weights, tf


class IFCA(Algorithm):
    """Each client trains the w_k = w_global + shared[k] of least loss. w_k += their mean update."""

    def __init__(self, clusters: int = 2) -> None:
        if not (isinstance(clusters, int) and clusters > 0):
            raise ValueError(f"clusters must be a whole number above 0, not {clusters}.")
        self.clusters = clusters

    def init_server(self, weights: Weights) -> list[Weights]:
        return [tuple(map(tf.zeros_like, weights))] * self.clusters

    def _choice(self, client: Client) -> tuple[tf.Tensor, Weights]:
        """Returns a one-hot vector and its model. Ties, as in round 1, are dealt out in turn."""
        models = [tuple(map(tf.add, client.global_weights, each)) for each in client.shared]
        order = (tf.range(self.clusters) + client.number) % self.clusters
        k = order[tf.argmin(tf.gather([client.mean_loss(model) for model in models], order))]
        return tf.one_hot(k, self.clusters), tuple(tf.stack(each)[k] for each in zip(*models))

    def start(self, client: Client) -> Weights:
        return self._choice(client)[1]

    personal = start

    def report(self, update: Weights, client: ReportingClient) -> Report:
        chosen = tf.unstack(self._choice(client)[0])
        extra = [(share, [share * u for u in update]) for share in chosen]
        logs = {f"cluster_{k}": share for k, share in enumerate(chosen)}
        size = 4 + 4 * sum(u.shape.num_elements() for u in update)  # That is k and one update.
        return Report(update, extra=extra, logs=logs, bytes_up=size)

    def advance(self, update: Weights, server: Server) -> tuple[Weights, list[list[tf.Tensor]]]:
        means = ([tf.math.divide_no_nan(s, share) for s in sums] for share, sums in server.extra)
        pairs = zip(server.shared, means)
        return update, [[d + m - u for d, m, u in zip(*pair, update)] for pair in pairs]
