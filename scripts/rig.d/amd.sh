# shellcheck shell=bash
# The AMD rig, for scripts/rig: QEMU without acceleration, which shares the host's files over 9p.
# shellcheck disable=SC2034,SC2154 # It shares its variables with scripts/rig.

readonly default_timeout=120

prepare_machine() {
    emulator=$(command -v qemu-system-x86_64 || "$here/rig.d/fetch-qemu")
}

# QEMU needs each comma in an option's value doubled.
escape() { printf %s "${1//,/,,}"; }

run_machine() {
    local name ports=()
    # QEMU copies byte by byte if the CPU advertises fast strings, and each paging level slows it.
    local model=max,erms=off,fsrm=off,la57=off
    # Files, unlike pipes, never make QEMU hold back output that a power-off would then lose.
    for name in stdout stderr status; do
        ports+=(-chardev "file,id=$name,append=on,path=$(escape "$run/$name")"
            -device "virtserialport,chardev=$name,name=$name")
    done
    exec_tied "$emulator" -nodefaults -no-user-config -display none -no-reboot \
        -machine q35,sata=off,smbus=off -accel tcg -cpu "$model" -smp "$cpus" -m "$memory" \
        -kernel "$kernel/vmlinuz" -initrd "$run/initramfs" -append "$kernel_arguments" \
        -chardev "file,id=console,path=$(escape "$console")" -serial chardev:console \
        -fsdev local,id=host,path=/,security_model=none,multidevs=remap \
        -device virtio-9p-pci,fsdev=host,mount_tag=host \
        -device virtio-serial-pci,ioeventfd=off,max_ports=5 "${ports[@]}" \
        -chardev stdio,id=stdin -device virtserialport,chardev=stdin,name=stdin
}
