#!/bin/sh
# Runs as root, or under fakeroot, in a root whose base packages are unpacked but unknown to dpkg.
# The arguments are the dependencies that were left out.
set -eu
cd "${0%/*}"
export DEBIAN_FRONTEND=noninteractive HOME=/root

# The base depends on itself in circles, but its files are there already.
dpkg --install --force-depends --force-confnew base/*.deb
if [ $# -gt 0 ]; then
    # apt refuses to work while a dependency is missing.
    mkdir -p without/DEBIAN
    provided=$(printf '%s (= 999:0), ' "$@")
    printf '%s\n' 'Package: oncevm-without' 'Version: 1' 'Architecture: all' 'Maintainer: oncevm' \
        "Provides: ${provided%, }" 'Description: Stands in for what root.without left out' >without/DEBIAN/control
    dpkg-deb --build without
    dpkg --install without.deb
fi
set -- other/*.deb
if [ -e "$1" ]; then
    # apt knows the order in which to install the rest.
    apt-get --yes --no-install-recommends -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0 install ./other/*.deb
fi
useradd --uid 1000 --user-group --no-create-home --shell /bin/bash --comment user user

rm -rf base other /var/cache/apt/*.bin /var/cache/debconf/*-old /var/lib/dpkg/*-old
rm -f /var/log/apt/* /var/log/dpkg.log /var/log/alternatives.log
if [ -n "${FAKEROOTKEY-}" ]; then
    # Only fakeroot knows these.
    find / -xdev -printf '%U %G %m %p\0' >attributes
fi
