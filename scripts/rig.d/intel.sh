# shellcheck shell=bash
# The Intel rig, for scripts/rig: Bochs, which emulates VT-x with EPT. It can share no files, so its
# disk has a small Debian and copies of what the command needs.
# shellcheck disable=SC2034,SC2154 # It shares its variables with scripts/rig.

# Bochs runs about a tenth as fast as its own clock.
readonly default_timeout=600
readonly spare_disk_mib=4096

# prepare_machine COMMAND [ARG...]
prepare_machine() {
    need xorriso xorriso
    tools=$("$here/rig.d/fetch-bochs") && make_disk "$@" && make_boot_disc && write_settings
}

make_disk() {
    local path paths mib
    IFS=: read -ra paths <<<"${ONCEVM_RIG_FILES:-}"
    cp -a "$tools/system" "$run/disk" && mkdir -p "$run/disk$PWD" || return
    for path in "$@" "${paths[@]}"; do
        if [[ -f $path || ":${ONCEVM_RIG_FILES:-}:" == *":$path:"* ]]; then
            path=$(realpath -s -- "$path")
            mkdir -p "$run/disk${path%/*}" && cp -aT "$path" "$run/disk$path" || return
        fi
    done
    mib=$(($(du -sm "$run/disk" | cut -f 1) + spare_disk_mib))
    PATH=$PATH:/usr/sbin:/sbin mke2fs -q -t ext4 -O ^has_journal -d "$run/disk" "$run/disk.img" \
        "$(((mib + 62) / 63 * 63))M" >/dev/null && rm -rf "$run/disk"
}

make_boot_disc() {
    mkdir "$run/disc" &&
        cp "$tools"/bochs/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} \
            "$kernel/vmlinuz" "$run/initramfs" "$run/disc" &&
        echo "default /vmlinuz initrd=/initramfs $kernel_arguments" >"$run/disc/isolinux.cfg" &&
        xorriso -as mkisofs -quiet -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table \
            -o "$run/boot.iso" "$run/disc" 2>/dev/null
}

# With this clock, a busy millisecond is a million instructions, whatever the host's load.
write_settings() {
    ln -s "$tools/bochs/usr/share" "$run/share" && ln -s "$(realpath "$console")" "$run/com1" &&
        cat >"$run/bochsrc" <<END
display_library: term, options="hideIPS"
plugin_ctrl: speaker=0, parallel=0, gameport=0
romimage: file=share/bochs/BIOS-bochs-latest
vgaromimage: file=share/vgabios/vgabios.bin
cpu: model=${ONCEVM_RIG_MODEL:-corei7_skylake_x}, count=1, ips=1000000000, ignore_bad_msrs=1, reset_on_triple_fault=0
clock: sync=none, time0=utc
memory: guest=$memory, host=$((memory < 2048 ? memory : 2048))
ata0-master: type=disk, path=disk.img, mode=flat
ata1-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=com1
com2: enabled=1, mode=file, dev=stdout
com3: enabled=1, mode=file, dev=stderr
com4: enabled=1, mode=file, dev=status
panic: action=fatal
error: action=ignore
info: action=ignore
END
}

run_machine() {
    local libraries=$tools/bochs/usr/lib/x86_64-linux-gnu
    cd "$run" || return
    # Its display is a terminal that nobody reads, where Bochs would block after some kilobytes. A
    # dumb one gets only a few lines.
    TERM=dumb TERMINFO=$tools/bochs/usr/share/terminfo LTDL_LIBRARY_PATH=$libraries/bochs/plugins \
        exec_tied "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
        "$tools/bochs/usr/bin/bochs-bin" -q -f bochsrc </dev/null
}
