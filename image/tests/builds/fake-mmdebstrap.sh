#!/bin/sh
# Stands in for mmdebstrap: fills the last argument with a few of the host's programs.
set -e
for root; do :; done
control=$(dirname "$0")

echo called >> "$control/calls"
# Wait in a grandchild that carries the directory's name, so that a test can look for survivors.
sh -c 'while [ -e "$0/hold" ]; do sleep 0.02; done' "$control"

for directory in bin sbin lib lib64; do
    mkdir -p "$root/usr/$directory"
    ln -s "usr/$directory" "$root/$directory"
done
for program in sh env cat chmod id ln mkdir sleep stat; do
    cp "/bin/$program" "$root/usr/bin/"
    for library in $(ldd "/bin/$program" | grep -o '/[^ ]*'); do
        mkdir -p "$root$(dirname "$library")"
        [ -e "$root$library" ] || cp "$library" "$root$library"
    done
done
echo '#!/bin/sh' > "$root/usr/sbin/ldconfig"
chmod +x "$root/usr/sbin/ldconfig"
cp "$control/release" "$root/release"
