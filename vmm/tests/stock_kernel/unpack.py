"""unpack.py VMLINUZ VMLINUX: takes the ELF file out of Debian's kernel, and adds ACPI tables.

That kernel does not take virtio-mmio devices from its command line. The tables go where firmware
would leave them, as one more segment, so that the machine itself needs no change.
"""

import struct
import subprocess
import sys
from pathlib import Path

FIRMWARE = 0xE0000
DEVICES = 3
PT_LOAD, PT_NOTE = 1, 4


def checksummed(data, at):
    return data[:at] + bytes([-sum(data) % 256]) + data[at + 1 :]


def table(signature, body, revision=2):
    head = struct.pack("<4sIBB6s8s12x", signature, 36 + len(body), revision, 0, b"ONCEVM", b"TEST")
    return checksummed(head + body, 9)


def with_length(body):
    length = len(body) + 2
    return bytes([0x40 | length & 15, length >> 4]) + body


def device(slot):
    window = struct.pack("<BHBII", 0x86, 9, 1, 0xD0000000 + slot * 0x1000, 0x1000)
    edge_triggered = struct.pack("<BHBBI", 0x89, 6, 3, 1, 5 + slot)
    resources = window + edge_triggered + b"\x79\0"
    names = b"\x08_HID\x0dLNRO0005\0" + b"\x08_UID\x0a" + bytes([slot]) + b"\x08_CRS\x11"
    buffer = with_length(bytes([0x0A, len(resources)]) + resources)
    return b"\x5b\x82" + with_length(b"VIO%d" % slot + names + buffer)


def tables():
    """Each starts at a multiple of 512 bytes."""
    xsdt, fadt, madt, dsdt = (FIRMWARE + 512 * index for index in range(1, 5))
    pointer = checksummed(struct.pack("<8sB6sBI", b"RSD PTR ", 0, b"ONCEVM", 2, 0), 8)
    reduced_hardware, no_vga_or_clock = 1 << 20, 0x24
    fixed = struct.pack("<73xHxI24xQ128x", no_vga_or_clock, reduced_hardware, dsdt)
    local_apic, ioapic = (
        struct.pack("<4BI", 0, 8, 0, 0, 1),
        struct.pack("<4BII", 1, 12, 1, 0, 0xFEC00000, 0),
    )
    parts = [
        checksummed(pointer + struct.pack("<IQ4x", 36, xsdt), 32),
        table(b"XSDT", struct.pack("<QQ", fadt, madt)),
        table(b"FACP", fixed, revision=6),
        table(b"APIC", struct.pack("<II", 0xFEE00000, 0) + local_apic + ioapic),
        table(b"DSDT", b"\x10" + with_length(b"\\_SB_" + b"".join(map(device, range(DEVICES))))),
    ]
    return b"".join(part.ljust(512, b"\0") for part in parts)


packed = Path(sys.argv[1]).read_bytes()
offset, length = struct.unpack_from("<II", packed, 0x248)
start = (packed[0x1F1] + 1) * 512 + offset
# The last four bytes are the size.
payload = packed[start : start + length - 4]
elf = bytearray(
    subprocess.run(["zstd", "-d"], input=payload, capture_output=True, check=True).stdout
)
first, size, count = struct.unpack_from("<Q14xHH", elf, 32)
note = next(at for at in range(first, first + size * count, size) if elf[at] == PT_NOTE)
added = tables()
struct.pack_into("<II6Q", elf, note, PT_LOAD, 4, len(elf), FIRMWARE, FIRMWARE, *[len(added)] * 2, 1)
Path(sys.argv[2]).write_bytes(elf + added)
