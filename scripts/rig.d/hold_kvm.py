"""Keeps two VMs that never run, for as long as the rig is up.

Linux patches its own code whenever the first vCPU of some kind appears or the last one goes. QEMU
can miss a patch on the other CPU, and the rig's kernel then dies on a stale `int3`. With one vCPU
of each kind always there, nothing is patched while tests run.
"""

import fcntl
import os
import signal
import struct

KVM_CREATE_VM = 0xAE01
KVM_CREATE_VCPU = 0xAE41
KVM_CREATE_IRQCHIP = 0xAE60
KVM_SET_MSRS = 0x4008AE89
MSR_APIC_BASE = 0x1B

ready, has_started = os.pipe()
if os.fork():
    os.close(has_started)
    os._exit(0 if os.read(ready, 1) else 1)

kvm = os.open("/dev/kvm", os.O_RDWR)
without_apic, with_apic = (fcntl.ioctl(kvm, KVM_CREATE_VM) for _ in range(2))
fcntl.ioctl(without_apic, KVM_CREATE_VCPU)
fcntl.ioctl(with_apic, KVM_CREATE_IRQCHIP)
# A new APIC is off in software, and this turns it off in hardware too.
vcpu = fcntl.ioctl(with_apic, KVM_CREATE_VCPU)
fcntl.ioctl(vcpu, KVM_SET_MSRS, struct.pack("=I4xI4xQ", 1, MSR_APIC_BASE, 0))
os.write(has_started, b".")
signal.pause()
