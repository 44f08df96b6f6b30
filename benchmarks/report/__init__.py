"""Results as tables and a chart: `python -m benchmarks.report` puts them in the docs."""
