"""The loader: options, epochs, ranks, state and the hand-over to the training loop."""
