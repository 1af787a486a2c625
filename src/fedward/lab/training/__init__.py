"""The training loop, batching and augmentation."""
