check_PROGRAMS   += host_pair
host_pair_SOURCES = test/hosts/pair.c
host_pair_LDADD   = $(INTERNAL_LIBS)
