dnl FERRY_OPTIONAL(PREFIX, name, pkg-config module, what it is for)
dnl Adds --with-name, and sets PREFIX_CFLAGS, PREFIX_LIBS, $have_name and HAVE_PREFIX as a
dnl conditional and as a macro. A package that was asked for and is missing stops configure.
AC_DEFUN([FERRY_OPTIONAL], [
AC_ARG_WITH([$2], [AS_HELP_STRING([--with-$2], [build $4 (default: if $3 is found)])])
have_$2=no
AS_IF([test "$with_$2" != no], [PKG_CHECK_MODULES([$1], [$3], [have_$2=yes], [:])])
AS_IF([test "$with_$2" = yes && test "$have_$2" = no],
      [AC_MSG_ERROR([pkg-config cannot find $3; set PKG_CONFIG_PATH, or $1_CFLAGS and $1_LIBS])])
AC_DEFINE_UNQUOTED([HAVE_$1], [$(test $have_$2 = yes && echo 1 || echo 0)], [1 if $3 is used.])
AM_CONDITIONAL([HAVE_$1], [test "$have_$2" = yes])
])
