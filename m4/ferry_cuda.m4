dnl Finds the CUDA toolkit. Sets NVCC, NVCC_ARCH, CUDA_CFLAGS, CUDART_LIBS, $have_cuda, and
dnl HAVE_CUDA as a conditional and as a macro.
AC_DEFUN([FERRY_CUDA], [
AC_ARG_WITH([cuda], [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
	[build for GPU ranks too (default: if nvcc is found)])])
AC_ARG_WITH([cuda-arch], [AS_HELP_STRING([--with-cuda-arch=LIST],
	[GPUs to compile for (default: those of 80,89,90,100 that nvcc knows)])])
AC_ARG_VAR([NVCC], [CUDA compiler])
AC_ARG_VAR([NVCCFLAGS], [CUDA compiler flags])

AS_CASE([$with_cuda],
	[no], [NVCC=],
	[yes|''], [AC_PATH_PROG([NVCC], [nvcc], [], [$PATH:${CUDA_HOME:-/usr/local/cuda}/bin])],
	[AC_PATH_PROG([NVCC], [nvcc], [], [$with_cuda/bin])])
dnl 11.8 brought sm_90 and the FP8 header.
AS_IF([test -n "$NVCC" && ! "$NVCC" --list-gpu-arch | grep -q compute_90],
      [AC_MSG_WARN([$NVCC is older than CUDA 11.8]); NVCC=])
AS_IF([test -z "$NVCC" && test "${with_cuda:-no}" != no],
      [AC_MSG_ERROR([cannot find nvcc 11.8 or later; give the toolkit's folder as --with-cuda=DIR])])

have_cuda=no
AS_IF([test -n "$NVCC"], [
	have_cuda=yes
	cuda_home=$(dirname "$(dirname "$(readlink -f "$(command -v "$NVCC")")")")
	AS_IF([test "$cuda_home" != /usr], [CUDA_CFLAGS="-isystem $cuda_home/include"])
	CUDART_LIBS="-L$cuda_home/lib64 -L$cuda_home/lib -lcudart_static -ldl -lrt"
	cuda_known=$("$NVCC" --list-gpu-arch | sed 's/compute_//')
	cuda_archs=$(echo "$with_cuda_arch" | tr , ' ')
	AS_IF([test -z "$cuda_archs"], [cuda_archs=$(echo "$cuda_known" | grep -xE '80|89|90|100')])
	for arch in ${cuda_archs:-80}; do
		AS_IF([echo "$cuda_known" | grep -qxF "$arch"], [],
		      [AC_MSG_ERROR([$NVCC cannot compile for sm_$arch])])
		NVCC_ARCH="$NVCC_ARCH -gencode arch=compute_$arch,code=sm_$arch"
	done
	dnl Later GPUs compile the last one's PTX when a group is created.
	NVCC_ARCH="$NVCC_ARCH -gencode arch=compute_$arch,code=compute_$arch"
])
AC_SUBST([NVCC_ARCH])
AC_SUBST([CUDA_CFLAGS])
AC_SUBST([CUDART_LIBS])
AC_DEFINE_UNQUOTED([HAVE_CUDA], [$(test $have_cuda = yes && echo 1 || echo 0)],
	[1 if GPU ranks are built.])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
])
