check_PROGRAMS += soak
soak_SOURCES    = test/soak/member.c test/soak/soak.c test/soak/soak.h
soak_LDADD      = $(INTERNAL_LIBS)

check_PROGRAMS += growth
growth_SOURCES  = test/soak/growth.c
growth_LDADD    = $(INTERNAL_LIBS)

check_PROGRAMS += detect
detect_SOURCES  = test/soak/detect.c
detect_LDADD    = $(INTERNAL_LIBS)
