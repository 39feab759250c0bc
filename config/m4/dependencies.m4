# Libraries and headers. An optional one that was asked for by name must be there.

AC_DEFUN([LANEWAY_DEPENDENCIES], [
AC_SEARCH_LIBS([dlopen], [dl])
AC_SEARCH_LIBS([shm_open], [rt])

# Only the headers are needed: the libraries are opened at run time.
AC_ARG_WITH([verbs],
    [AS_HELP_STRING([--without-verbs], [leave out the RC and SRD transports])],
    [], [with_verbs=check])
AS_IF([test "$with_verbs" != no], [
    have_verbs=yes
    AC_CHECK_HEADERS([infiniband/verbs.h infiniband/efadv.h], [], [have_verbs=no])
    AS_IF([test "$with_verbs,$have_verbs" = yes,no],
          [AC_MSG_ERROR([rdma-core's headers not found: install libibverbs-dev])])
    with_verbs=$have_verbs])
AS_IF([test "$with_verbs" = yes],
      [AC_DEFINE([HAVE_VERBS], [1], [Build the RC and SRD transports.])])
AM_CONDITIONAL([HAVE_VERBS], [test "$with_verbs" = yes])

AC_ARG_WITH([valgrind],
    [AS_HELP_STRING([--with-valgrind], [describe memory pools to valgrind])],
    [], [with_valgrind=no])
AS_IF([test "$with_valgrind" != no], [
    AC_CHECK_HEADER([valgrind/memcheck.h], [],
        [AC_MSG_ERROR([valgrind/memcheck.h not found: install valgrind])])
    AC_DEFINE([HAVE_VALGRIND], [1], [Describe memory pools to valgrind.])])

AC_ARG_WITH([gtest],
    [AS_HELP_STRING([--with-gtest=DIR], [prefix of GoogleTest, for 'make check'])])
AS_CASE([$with_gtest], [''|yes|no], [],
        [GTEST_INCLUDES="-isystem $with_gtest/include" GTEST_LIBDIR="-L$with_gtest/lib"])
AC_SUBST([GTEST_INCLUDES])
AC_SUBST([GTEST_LIBDIR])
AC_MSG_CHECKING([for GoogleTest])
have_gtest=no
AS_IF([test "$with_gtest" != no &&
       echo '#include <gtest/gtest_prod.h>' | $CXX $CPPFLAGS $GTEST_INCLUDES -E -x c++ - >/dev/null 2>&1],
      [have_gtest=yes])
AC_MSG_RESULT([$have_gtest])
AM_CONDITIONAL([HAVE_GTEST], [test "$have_gtest" = yes])
])
