AC_PREREQ([2.69])
AC_INIT([ferry], [0.2.0])
AC_CONFIG_SRCDIR([include/ferry.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([foreign subdir-objects serial-tests tar-ustar -Wall])
AM_SILENT_RULES([yes])

dnl libtool's current:revision:age. It follows the interface, not the release.
AC_SUBST([FERRY_ABI], [2:0:2])

AC_PROG_CC
AM_PROG_AR
dnl Frameworks link the static library into shared ones.
LT_INIT([pic-only])
AC_CHECK_TOOL([OBJCOPY], [objcopy], [false])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

dnl Only the headers are needed: the library is found at run time.
PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.14])
PKG_CHECK_MODULES([HWLOC], [hwloc >= 2.1])
PKG_CHECK_MODULES([JSON], [json-c >= 0.15])
FERRY_CUDA
FERRY_NCCL
AC_CHECK_PROGS([PYTHON], [python3])
AM_CONDITIONAL([HAVE_PYTHON], [test -n "$PYTHON"])
FERRY_OPTIONAL([MPI], [mpi], [ompi-c], [ferry_perf, and the self-test under mpirun])
FERRY_OPTIONAL([CRITERION], [criterion], [criterion], [the unit tests])
FERRY_OPTIONAL([VERBS], [verbs], [libibverbs >= 1.14.35], [the fake EFA device of the tests])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AM_CONDITIONAL([WERROR], [test "$enable_werror" = yes])

AC_CONFIG_FILES([Makefile ferry.pc ferry-nccl-ep.pc])
AC_OUTPUT
AC_MSG_NOTICE([GPU ranks: $have_cuda; libnccl_ep: $have_nccl; ferry_perf: $have_mpi; unit tests: $have_criterion])
