"""Fine-tuning any PyTorch model on a score that has no gradient."""
