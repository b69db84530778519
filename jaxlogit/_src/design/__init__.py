"""Every product with X. Each kind of X is one more `Matrix`, with the same few products."""
