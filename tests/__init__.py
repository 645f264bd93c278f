"""The test suite. It is a package so that tests can import `tests.oracle` and the like."""
