## test/suites/examples builds these against the installed library, as a user would.

EXTRA_DIST += examples/client_server.c examples/common.h examples/one_sided.c examples/tags.c
