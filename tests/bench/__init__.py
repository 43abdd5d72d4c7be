"""Ingot beside its peers, in one run. Start with `make bench BENCH_FLAGS=--help`."""
