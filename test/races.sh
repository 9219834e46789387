#!/usr/bin/env bash
# From the build folder: the ring, the proxy, the watch and the profile under ThreadSanitizer. Criterion cannot run under
# it, so the self-test drives them, with its ranks as threads.
set -euo pipefail

# shellcheck source=test/sanitizer.sh
source "$(dirname "$0")/sanitizer.sh"
sanitizer_build races 'ferry_info libstandin-fi.la' --without-criterion --disable-static \
	CFLAGS='-O2 -g -fsanitize=thread'

export TSAN_OPTIONS=halt_on_error=1 FI_PROVIDER_PATH=$PWD/.libs FERRY_WINDOW_BYTES=2M
selftest() {
	sanitized ./ferry_info --selftest "$@"
}
STANDIN='cxi-2.5 nics=8' FERRY_GDR_FLUSH=on FERRY_PROFILE=profile selftest -p cxi
rm -r profile
if [[ -n ${TEST_LONG:-} ]]; then
	selftest -p tcp
	STANDIN='cxi-1.22 nics=8' selftest -p cxi
fi
echo "ThreadSanitizer found nothing."
