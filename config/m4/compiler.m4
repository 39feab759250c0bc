# Build modes and the compiler flags that follow from them.

# Runs before AC_PROG_CC, which would otherwise choose the default CFLAGS.
AC_DEFUN([LANEWAY_BUILD_MODE], [
AC_ARG_ENABLE([debug],
    [AS_HELP_STRING([--enable-debug], [no optimisation, internal assertions on])],
    [], [enable_debug=no])
AC_ARG_ENABLE([sanitizer],
    [AS_HELP_STRING([--enable-sanitizer=address|thread],
        [build with ASan and UBSan, or with TSan; internal assertions on])],
    [], [enable_sanitizer=no])
AC_ARG_ENABLE([coverage],
    [AS_HELP_STRING([--enable-coverage], [instrument for gcov])], [], [enable_coverage=no])
AC_ARG_ENABLE([werror],
    [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])],
    [], [enable_werror=no])

AC_ARG_ENABLE([precompiled-header],
    [AS_HELP_STRING([--enable-precompiled-header], [build the unit tests faster; needs g++])])

AS_IF([test "$enable_debug" = yes || test "$enable_coverage" = yes], [: ${CFLAGS="-O0 -g"}],
      [test "$enable_sanitizer" != no], [: ${CFLAGS="-O1 -g"}],
      [: ${CFLAGS="-O2 -g"}])
# Only tests are C++, and compiling them takes longer than running them.
: ${CXXFLAGS="-O0 -g1"}

AS_IF([test "$enable_debug" = yes || test "$enable_sanitizer" != no],
      [AC_DEFINE([ENABLE_ASSERT], [1], [Check internal invariants.])])
])

AC_DEFUN([LANEWAY_COMPILER_FLAGS], [
WARNING_FLAGS="-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers"
# Two false alarms. gcc 8 objects to a local variable named main. On aarch64, where taking a lock is
# a call, gcc loses track of which fields of a parameter block its mask guards.
AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#if defined(__clang__) || __GNUC__ > 8
#error
#endif]])], [WARNING_FLAGS="$WARNING_FLAGS -Wno-main"])
AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#if defined(__clang__) || !defined(__aarch64__)
#error
#endif]])], [WARNING_FLAGS="$WARNING_FLAGS -Wno-maybe-uninitialized"])
AS_IF([test "$enable_werror" = yes], [WARNING_FLAGS="$WARNING_FLAGS -Werror"])
AC_SUBST([WARNING_FLAGS])

AS_CASE([$enable_sanitizer],
    [no], [INSTRUMENT_FLAGS=],
    [yes|address], [INSTRUMENT_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"],
    [thread], [INSTRUMENT_FLAGS="-fsanitize=thread"],
    [AC_MSG_ERROR([--enable-sanitizer takes 'address' or 'thread', not '$enable_sanitizer'])])
AS_IF([test "$enable_coverage" = yes],
      [INSTRUMENT_FLAGS="$INSTRUMENT_FLAGS --coverage -fprofile-update=atomic"])
AC_SUBST([INSTRUMENT_FLAGS])
AM_CONDITIONAL([INSTRUMENTED], [test -n "$INSTRUMENT_FLAGS"])

AS_IF([$CXX --version 2>&1 | grep -q clang], [enable_precompiled_header=no])
AM_CONDITIONAL([PRECOMPILED_HEADER], [test "$enable_precompiled_header" = yes])
])

# Values for build_info.h. They stay out of config.h so that a new revision rebuilds little.
AC_DEFUN([LANEWAY_BUILD_INFO], [
AS_IF([test -e "$srcdir/.git"], [GIT_REVISION=`git -C "$srcdir" rev-parse --short=7 HEAD 2>/dev/null`],
      [GIT_REVISION=`cat "$srcdir/.revision" 2>/dev/null`])
AC_SUBST([GIT_REVISION], [${GIT_REVISION:-unknown}])
CONFIGURE_FLAGS=`printf '%s' "$ac_configure_args" | sed -e 's/^ *//' -e "s/'//g" -e 's/[["\\]]/\\\\&/g'`
AC_SUBST([CONFIGURE_FLAGS])
AM_SUBST_NOTMAKE([CONFIGURE_FLAGS])
])
