#!/bin/sh
# make-mirror.sh DIR RELEASE: a signed mirror in DIR/debian and DIR/debian-security, with its keys in
# DIR/keyring.gpg. Its one large package has a few of the host's programs, and provides the base
# system. The package `release` has the file /release, which says RELEASE in its security update.
# With the release "expired", its lists are so.
set -eu
cd "$1"
[ "$2" = expired ] && expiry=yesterday || expiry=tomorrow
export GNUPGHOME="$PWD/gpg"
rm -rf debian debian-security root

# package ARCHIVE SUITE NAME VERSION COMPRESSION FIELD packs the directory `root`.
package() {
    file=pool/$3_$4.deb list=$1/dists/$2/main/binary-amd64/Packages
    mkdir -p "$1/pool" "${list%/*}"
    tar --create --owner=0 --group=0 --auto-compress --file "data.tar.$5" --directory root .
    echo 2.0 >debian-binary
    ar rc "$1/$file" debian-binary "data.tar.$5"
    printf 'Package: %s\nVersion: %s\nArchitecture: amd64\nFilename: %s\nSize: %s\nSHA256: %.64s\n%s\n\n' \
        "$3" "$4" "$file" "$(stat -c %s "$1/$file")" "$(sha256sum "$1/$file")" "$6" >>"$list"
    rm -r root "data.tar.$5"
}

sign() {
    dir=$1/dists/$2 list=main/binary-amd64/Packages
    mkdir -p "$dir/${list%/*}" && touch "$dir/$list"
    printf 'Suite: %s\nValid-Until: %s\nArchitectures: amd64\nComponents: main\nSHA256:\n %.64s %s %s\n' \
        "$2" "$(date -Rud "$expiry")" "$(sha256sum "$dir/$list")" "$(stat -c %s "$dir/$list")" "$list" |
        gpg --quiet --batch --clearsign >"$dir/InRelease"
}

mkdir -p root/bin root/sbin
for program in sh env cat chmod id ln mkdir sleep stat; do
    cp "/bin/$program" root/bin/
    for library in $(ldd "/bin/$program" | grep -o '/[^ ]*'); do
        mkdir -p "root$(dirname "$library")"
        [ -e "root$library" ] || cp "$library" "root$library"
    done
done
echo '#!/bin/sh' >root/sbin/ldconfig
chmod +x root/sbin/ldconfig
install -m 4755 /dev/null root/bin/kept
install -m 4755 /dev/null root/bin/cleared
base='bash, coreutils, dash, debianutils, diffutils, findutils, grep, gzip, hostname, libc-bin, mawk'
base="$base, ncurses-base, ncurses-bin, netbase, procps, sed, tar, tzdata, debian-archive-keyring"
package debian bookworm base-files 1 gz "Provides: $base
Depends: release (>= 1)"
mkdir root && touch root/unwanted
package debian bookworm unwanted 1 xz 'Essential: yes'
mkdir root && echo old >root/release
package debian bookworm release 1 xz 'Priority: optional'
mkdir root && echo "$2" >root/release
package debian-security bookworm-security release 1+deb12u1 xz 'Priority: optional'

if [ ! -e gpg ]; then
    mkdir -m 700 gpg
    gpg --quiet --batch --passphrase '' --quick-generate-key mirror ed25519 sign never
    gpg --export >keyring.gpg
fi
sign debian bookworm
sign debian bookworm-updates
sign debian-security bookworm-security
gpgconf --kill gpg-agent
