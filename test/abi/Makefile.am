## Nothing to build: test/suites/abi compiles the probe against each set of headers.

EXTRA_DIST += test/abi/compare_headers.py test/abi/probe.c
