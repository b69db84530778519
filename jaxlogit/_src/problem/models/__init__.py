"""The models: each is a row's loss as a function of its logits."""
