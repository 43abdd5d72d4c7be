"""The workloads in PyTorch: a Peer for each family."""
