## Included from the top Makefile.am, which explains the conventions.
