"""Speed and memory measurements. docs/benchmarks.md has their commands."""
