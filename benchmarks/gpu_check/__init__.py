"""Proof that training works on a GPU, with no download. docs/benchmarks.md describes the parts."""
