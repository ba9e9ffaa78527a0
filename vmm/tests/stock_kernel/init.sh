#!/busybox sh
# shellcheck shell=sh
set -e
/busybox mount -t devtmpfs none /dev
for module in /modules/*; do /busybox insmod "$module" || true; done
/busybox mount -t erofs -o ro /dev/vda /image
/busybox mount --bind /dev /image/dev
exec /busybox chroot /image /usr/bin/python3 -c '
import mmap, os, socket

host = socket.socket(socket.AF_VSOCK)
host.connect((socket.VMADDR_CID_HOST, 1))
channel = host.makefile("rwb")
disk = os.open("/dev/vdb", os.O_RDWR | os.O_DIRECT)
size = 1 << 20
new, old = mmap.mmap(-1, size), mmap.mmap(-1, size)
while channel.readinto(new) == size:
    os.preadv(disk, [old], 0)
    os.pwritev(disk, [new], 0)
    channel.write(old)
    channel.flush()
'
