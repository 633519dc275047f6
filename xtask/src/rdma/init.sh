#!/boot/busybox sh
# A guest's first process. It ends by handing a serial port to a shell; see machine.rs.
set -e
. /boot/settings
box=/boot/busybox

$box mkdir -p /proc /sys /dev /tmp /run /etc
$box mount -t proc proc /proc
$box mount -t sysfs sys /sys
$box mount -t devtmpfs dev /dev
$box mkdir /dev/shm
$box mount -t tmpfs shm /dev/shm
$box ln -s /proc/self/fd /dev/fd
for module in /boot/modules/*; do $box insmod "$module"; done

index=0
for share; do
  [ "$share" != /etc ] || share=/host/etc
  $box mkdir -p "$share"
  $box mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 "share$index" "$share"
  index=$((index + 1))
done
for folder in bin sbin lib lib64; do $box ln -s "usr/$folder" "/$folder"; done
for file in alternatives group ld.so.cache passwd; do $box ln -s "/host/etc/$file" /etc; done
echo '127.0.0.1 localhost' >/etc/hosts

# The verbs library finds its provider on the library path, by the name in this file.
$box mkdir /etc/libibverbs.d /run/providers
$box cp "$packages/etc/libibverbs.d/rxe.driver" /etc/libibverbs.d
$box cp "$packages"/usr/lib/*/libibverbs/librxe-* /run/providers
export LD_LIBRARY_PATH="$libraries:/run/providers" PATH="$programs:/usr/sbin:/usr/bin" HOME=/tmp

$box hostname "guest$GUEST"
$box ip link set lo up
$box ip address add "10.77.0.$GUEST/24" dev eth0
# Emulation costs by the packet, so make room for RoCE's largest.
$box ip link set eth0 mtu 4200 up
"$packages/usr/bin/rdma" link add rxe0 type rxe netdev eth0
ulimit -l unlimited
export TEST_EMULATED=y
cd "$workspace"
/usr/bin/bash <>"$(echo /dev/vport*)" >&0 || true
$box poweroff -f
