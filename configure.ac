AC_PREREQ([2.69])
AC_INIT([Laneway], [0.2.0], [], [laneway])
AC_CONFIG_SRCDIR([src/libucp.map])
AC_CONFIG_AUX_DIR([config/aux])
AC_CONFIG_MACRO_DIRS([config/m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

LANEWAY_BUILD_MODE
AC_PROG_CC
AC_PROG_CXX
AC_PROG_LN_S
: ${AR_FLAGS=cr}
AM_PROG_AR
AC_CHECK_TOOL([OBJCOPY], [objcopy])
LT_INIT([disable-static pic-only])

LANEWAY_COMPILER_FLAGS
LANEWAY_DEPENDENCIES
LANEWAY_BUILD_INFO

AC_CONFIG_FILES([Makefile build_info.h:config/build_info.h.in])
AC_OUTPUT

AC_MSG_NOTICE([Laneway $VERSION: CFLAGS "$CFLAGS", sanitizer $enable_sanitizer, verbs $with_verbs, valgrind $with_valgrind, unit tests $have_gtest])
