check_PROGRAMS += soak
soak_SOURCES    = test/soak/member.c test/soak/soak.c test/soak/soak.h
soak_LDADD      = $(INTERNAL_LIBS)
