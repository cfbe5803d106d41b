"""Runs a backend's tasks as processes, here or under a scheduler.

The process that called `fit` never joins a cluster, since TensorFlow could not leave it again. It
starts tasks as children (`task`), and as the chief's `supervisor` it holds the lock and writes the
records. Under TF_CONFIG each other role is a `member`, which starts its one task. They all talk
through files in the run directory (`shared_files`), where the tasks also find their `job`.
"""
