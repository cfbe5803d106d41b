"""Where a round runs: on this process's threads, on a cluster, or in TensorFlow Federated."""
