## What other projects build against: headers, link-time names, the static library, and the
## pkg-config and CMake files.

API_VERSION = 1.22.0

pkgconfigdir   = $(libdir)/pkgconfig
pkgconfig_DATA = ucx.pc ucx-ucs.pc ucx-uct.pc
cmakedir       = $(libdir)/cmake/ucx
cmake_DATA     = ucx-config.cmake ucx-config-version.cmake
archivedir     = $(libdir)
archive_DATA   = libucp.a
CLEANFILES    += $(pkgconfig_DATA) $(cmake_DATA) $(archive_DATA) libucp-whole.o

fill_template = sed -e 's|@name[@]|$(basename $@)|' -e 's|@prefix[@]|$(prefix)|' \
    -e 's|@libdir[@]|$(libdir)|' -e 's|@includedir[@]|$(includedir)|' \
    -e 's|@VERSION[@]|$(VERSION)|' -e 's|@API_VERSION[@]|$(API_VERSION)|' \
    -e 's|@private_libs[@]|$(libucs_la_LIBADD) -pthread $(LIBS)|' \
    -e "s|@includedir_from_libdir[@]|$$(realpath -ms --relative-to='$(libdir)' '$(includedir)')|"

$(pkgconfig_DATA): config/package/ucx.pc.in Makefile
	$(AM_V_GEN)$(fill_template) $< >$@

$(cmake_DATA): %: config/package/%.in Makefile
	$(AM_V_GEN)$(fill_template) $< >$@

## One object with the internal names made local, so that they cannot clash with the program's.
libucp.a: $(INTERNAL_LIBS)
	$(AM_V_GEN)$(LD) -r -o libucp-whole.o --whole-archive $(INTERNAL_LIBS:%.la=.libs/%.a)
	$(AM_V_at)$(OBJCOPY) --localize-hidden libucp-whole.o
	$(AM_V_at)rm -f $@ && $(AR) crs $@ libucp-whole.o

install-data-local:
	for header in $(public_headers:src/%=%); do \
	    $(MKDIR_P) "$(DESTDIR)$(includedir)/$${header%/*}" && \
	    $(INSTALL_HEADER) "$(srcdir)/src/$$header" "$(DESTDIR)$(includedir)/$$header" || exit; \
	done

## Configure scripts pass all four of UCX's libraries. The run-time names, for hosts without stock
## UCX, stay in a folder of their own: on the library path they would break stock's libuct.
## libucp.la goes, since it would make every libtool consumer need libnuma's development files.
install-exec-hook:
	$(MKDIR_P) "$(DESTDIR)$(pkglibdir)"
	cd "$(DESTDIR)$(libdir)" && rm -f libucp.la && for name in ucs ucm uct; do \
	    ln -sf libucp.so.0 lib$$name.so && ln -sf libucp.a lib$$name.a || exit; \
	done
	cd "$(DESTDIR)$(pkglibdir)" && for name in ucp ucs ucm; do \
	    ln -sf ../libucp.so.0 lib$$name.so.0 || exit; \
	done

uninstall-local:
	for header in $(public_headers:src/%=%); do rm -f "$(DESTDIR)$(includedir)/$$header"; done
	rm -f "$(DESTDIR)$(libdir)"/libuc[smt].so "$(DESTDIR)$(libdir)"/libuc[smt].a \
	    "$(DESTDIR)$(libdir)"/libucp.so* "$(DESTDIR)$(pkglibdir)"/libuc[psm].so.0

## In a git checkout the tarball holds every tracked file, whether or not a fragment names it.
dist-hook:
	echo $(GIT_REVISION) >$(distdir)/.revision
	if test -e $(srcdir)/.git; then \
	    git -C $(srcdir) ls-files -z | tar -C $(srcdir) --null -T - -c | \
	        tar -C $(distdir) --skip-old-files --no-same-owner -x; \
	fi

EXTRA_DIST += config/package/ucx.pc.in $(cmake_DATA:%=config/package/%.in)
