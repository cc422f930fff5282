"""The suites of benches/compare."""
