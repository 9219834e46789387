dnl Finds NCCL, after FERRY_CUDA. Sets NCCL_CFLAGS, NCCL_LIBS, $have_nccl and the conditional
dnl HAVE_NCCL. libnccl_ep takes only the header; its benchmark links the library.
AC_DEFUN([FERRY_NCCL], [
AC_ARG_WITH([nccl], [AS_HELP_STRING([--with-nccl@<:@=DIR@:>@],
	[build libnccl_ep (default: if CUDA and NCCL 2.27 or later are found)])])
AS_CASE([$with_nccl], [yes|no|''], [nccl_home=$NCCL_HOME], [nccl_home=$with_nccl])
AS_IF([test -n "$nccl_home"], [NCCL_CFLAGS="-isystem $nccl_home/include" NCCL_LIBS="-L$nccl_home/lib"])
dnl pip's NCCL has only the versioned name.
NCCL_LIBS="$NCCL_LIBS -Wl,-l:libnccl.so.2"

have_nccl=no
AS_IF([test "$with_nccl" != no && test "$have_cuda" = yes], [
	nccl_cppflags=$CPPFLAGS nccl_libs=$LIBS
	CPPFLAGS="$CPPFLAGS $NCCL_CFLAGS $CUDA_CFLAGS" LIBS="$NCCL_LIBS $CUDART_LIBS $LIBS"
	AC_MSG_CHECKING([for NCCL])
	AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <nccl.h>]],
		[[ncclWindow_t window = 0; return ncclGetVersion(0) || window;]])], [have_nccl=yes])
	AC_MSG_RESULT([$have_nccl])
	CPPFLAGS=$nccl_cppflags LIBS=$nccl_libs
])
AS_IF([test "${with_nccl:-no}" != no && test "$have_nccl" = no],
      [AC_MSG_ERROR([libnccl_ep needs CUDA and NCCL 2.27 or later; give its folder as --with-nccl=DIR])])
AC_SUBST([NCCL_CFLAGS])
AC_SUBST([NCCL_LIBS])
AC_DEFINE_UNQUOTED([HAVE_NCCL], [$(test $have_nccl = yes && echo 1 || echo 0)],
	[1 if libnccl_ep is built.])
AM_CONDITIONAL([HAVE_NCCL], [test "$have_nccl" = yes])
])
