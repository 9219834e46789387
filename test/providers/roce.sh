#!/usr/bin/env bash
# From the build folder: the protocol on the real verbs provider, over Soft-RoCE in an emulated
# machine with no network. The guest runs Debian's kernel, and this machine's /usr and build.
set -euo pipefail

top=$(realpath "$(dirname "$0")/../..")
guest=$PWD/roce
kernel=$(apt-cache depends linux-image-amd64 2>/dev/null | sed -n 's/.*Depends: //p;' | head -1 || true)
if [[ $(uname -m) != x86_64 || -z $kernel ]]; then
	echo "SKIP Soft-RoCE: it needs Debian's linux-image-amd64"
	exit
fi
release=${kernel#linux-image-}
if [[ ! -d $guest/$release ]]; then
	mkdir -p "$guest"
	(cd "$guest" && apt-get -qq download "$kernel" 2>/dev/null && dpkg -x "$kernel"_*.deb new)
	[[ -e $guest/new/lib ]] || ln -s usr/lib "$guest/new/lib"
	/sbin/depmod -b "$guest/new" "$release"
	mv "$guest/new" "$guest/$release" && rm "$guest"/*.deb
fi

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir -p "$root"/{dev,etc,modules,proc,sys,tmp,usr}
cp /bin/busybox "$root"
for folder in bin sbin lib lib64; do ln -s usr/$folder "$root/$folder"; done
cp -a /etc/{alternatives,libibverbs.d,ld.so.cache} "$root/etc"
# Without localhost, libfabric does not offer rxm over verbs.
echo '127.0.0.1 localhost' >"$root/etc/hosts"
/sbin/modprobe -d "$guest/$release" -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p dummy \
	crc32_generic rdma_rxe rdma_ucm | awk '$1 == "insmod" && !seen[$2]++ { print ++n + 10, $2 }' |
	while read -r order module; do cp "$module" "$root/modules/$order-${module##*/}"; done

# Soft-RoCE's completion queues are too small for libfabric's default universe.
cat >"$root/test" <<END
set -e
export PATH=/usr/bin:/usr/sbin TEST_PROVIDER=verbs FI_UNIVERSE_SIZE=16 FERRY_TIMEOUT_MS=60000
export CRITERION_JOBS=1 TEST_SEEDS=4
ip link set lo up
ip link add cable type dummy && ip address add 192.0.2.1/24 dev cable && ip link set cable mtu 9000 up
rdma link add rxe0 type rxe netdev cable
cd ${PWD@Q}
./ferry_info | grep -x 'provider: verbs'
FI_UNIVERSE_SIZE=1024 ./ferry_info | grep 'problem: .*set FI_UNIVERSE_SIZE'
source ${top@Q}/test/providers/suites.sh
protocol immediate message
suites verbs 'verbs/*'
FERRY_GDR_FLUSH=on ./ferry_test --filter 'reuse/copied*'
# A second NIC has only the IPv6 address that the kernel gives it.
ip link add bare type dummy && ip link set bare up && rdma link add rxe1 type rxe netdev bare
./ferry_info | grep -A3 'nic: rxe1' | grep 'kind of address'
./ferry_info | grep 'gpudirect_why: .*must also have mlx'
suites 'unlike NICs' 'shapes/nodes_may*'
echo 'Soft-RoCE passed.'
END
cat >"$root/init" <<END
#!/busybox sh
/busybox mount -t proc proc /proc && mount -t sysfs sysfs /sys && mount -t devtmpfs dev /dev
mkdir -p /dev/shm ${top@Q} && mount -t tmpfs shm /dev/shm && ln -s /proc/self/fd /dev/fd
for module in /modules/*; do insmod \$module; done
options=trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000
mount -t 9p -o \$options usr /usr && mount -t 9p -o \$options top ${top@Q}
mkdir -p ${PWD@Q} && mount -t 9p -o \$options build ${PWD@Q}
/usr/bin/bash /test
poweroff -f
END
chmod +x "$root/init"
(cd "$root" && find . | cpio --quiet -o -H newc) >"$guest/initrd"

shares=()
for share in usr:/usr "top:$top" "build:$PWD"; do
	path=${share#*:}
	shares+=(-virtfs "local,path=${path//,/,,},mount_tag=${share%%:*},security_model=none,readonly=on")
done
timeout 1500 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4096 -nic none -nodefaults \
	-display none -serial stdio -no-reboot -kernel "$guest/$release/boot/vmlinuz-$release" \
	-initrd "$guest/initrd" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
	"${shares[@]}" </dev/null | tee "$guest/log"
grep -q '^Soft-RoCE passed' "$guest/log"
