## What other projects build against: headers, link-time names, the static library, and the
## pkg-config, CMake and module files.

API_VERSION = 1.22.0

pkgconfigdir   = $(libdir)/pkgconfig
pkgconfig_DATA = ucx.pc ucx-ucs.pc ucx-uct.pc
cmakedir       = $(libdir)/cmake/ucx
cmake_DATA     = ucx-config.cmake ucx-config-version.cmake
modulesdir     = $(datadir)/modulefiles
modules_DATA   = modulefiles/laneway
archivedir     = $(libdir)
archive_DATA   = libucp.a
CLEANFILES    += $(pkgconfig_DATA) $(cmake_DATA) $(modules_DATA) $(archive_DATA) libucp-whole.o

ucx_libs     = -lucp $(ucx_uct_libs)
ucx_uct_libs = -luct $(ucx_ucs_libs)
ucx_ucs_libs = -lucs -lucm

fill_template = sed -e 's|@name[@]|$(basename $@)|' -e 's|@prefix[@]|$(prefix)|' \
    -e 's|@libdir[@]|$(libdir)|' -e 's|@includedir[@]|$(includedir)|' \
    -e 's|@VERSION[@]|$(VERSION)|' -e 's|@API_VERSION[@]|$(API_VERSION)|' \
    -e 's|@bindir[@]|$(bindir)|' -e 's|@libs[@]|$($(subst -,_,$(basename $@))_libs)|' \
    -e 's|@private_libs[@]|$(libucs_la_LIBADD) -pthread $(LIBS)|' \
    -e "s|@includedir_from_libdir[@]|$$(realpath -ms --relative-to='$(libdir)' '$(includedir)')|"

$(pkgconfig_DATA): config/package/ucx.pc.in Makefile
	$(AM_V_GEN)$(fill_template) $< >$@

$(cmake_DATA): %: config/package/%.in Makefile
	$(AM_V_GEN)$(fill_template) $< >$@

$(modules_DATA): packaging/modulefile.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(fill_template) $< >$@

## The layers become one object with the internal names made local, so that they clash neither with
## the program's nor with the public ones of src/stock, whose objects go in beside it.
stock_objects = $(filter-out %/status.lo,$(src_stock_libucs_la_OBJECTS)) $(src_stock_libuct_la_OBJECTS)
libucp.a: $(INTERNAL_LIBS) $(libucp_la_OBJECTS) $(stock_objects)
	$(AM_V_GEN)$(LD) -r -o libucp-whole.o $(call pic_objects,$(libucp_la_OBJECTS)) \
	    --whole-archive $(INTERNAL_LIBS:%.la=.libs/%.a)
	$(AM_V_at)$(OBJCOPY) --localize-hidden libucp-whole.o
	$(AM_V_at)rm -f $@ && $(AR) crs $@ libucp-whole.o $(call pic_objects,$(stock_objects))

pic_objects = $(foreach file,$(1),$(dir $(file)).libs/$(notdir $(file:.lo=.o)))

## A header of UCX's that we lack is installed as a refusal. Otherwise the compiler would go on to
## the system's copy, and mix stock's layouts with ours.
installed_name  = $(patsubst stock/include/%,%,$(1:src/%=%))
absent_headers  = $(filter-out $(call installed_name,$(public_headers)), \
                               $(shell cat $(srcdir)/config/package/stock-headers))

install-data-local:
	for header in $(public_headers:src/%=%); do \
	    target="$(DESTDIR)$(includedir)/$${header#stock/include/}"; \
	    $(MKDIR_P) "$${target%/*}" && $(INSTALL_HEADER) "$(srcdir)/src/$$header" "$$target" || exit; \
	done
	for header in $(absent_headers); do \
	    target="$(DESTDIR)$(includedir)/$$header"; \
	    $(MKDIR_P) "$${target%/*}" && rm -f "$$target" && \
	    echo "#error \"Laneway does not offer <$$header>\"" >"$$target" && chmod 644 "$$target" || exit; \
	done

## $(pkglibdir) is for LD_LIBRARY_PATH: it has the four libraries and nothing else. The .la files
## go, since they would tie every libtool consumer to this path.
install-exec-hook:
	$(MKDIR_P) "$(DESTDIR)$(pkglibdir)"
	cd "$(DESTDIR)$(libdir)" && rm -f $(notdir $(lib_LTLIBRARIES)) && for name in ucs uct ucm; do \
	    ln -sf libucp.a lib$$name.a || exit; \
	done
	cd "$(DESTDIR)$(pkglibdir)" && ln -sf ../libuc[pstm].so.0 .

uninstall-local:
	for header in $(call installed_name,$(public_headers)) $(absent_headers); do \
	    rm -f "$(DESTDIR)$(includedir)/$$header"; \
	done
	rm -f "$(DESTDIR)$(libdir)"/libuc[stm].a "$(DESTDIR)$(libdir)"/libuc[pstm].so* \
	    "$(DESTDIR)$(libdir)"/liblaneway-*.so "$(DESTDIR)$(pkglibdir)"/libuc[pstm].so.0

## In a git checkout the tarball holds every tracked file, whether or not a fragment names it.
dist-hook:
	echo $(GIT_REVISION) >$(distdir)/.revision
	if test -e $(srcdir)/.git; then \
	    git -C $(srcdir) ls-files -z | tar -C $(srcdir) --null -T - -c | \
	        tar -C $(distdir) --skip-old-files --no-same-owner -x; \
	fi

EXTRA_DIST += packaging/modulefile.in
EXTRA_DIST += config/package/stock-headers config/package/ucx.pc.in $(cmake_DATA:%=config/package/%.in)
