"""The one training loop, with its device, precision, optimiser and batches."""
