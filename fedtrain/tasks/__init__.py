"""What is predicted: the loss and the metrics."""
