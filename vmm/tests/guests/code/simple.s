# Guests that need no virtio device. At entry rsi points at Linux's boot parameters.

guest SPIN
    mov al, 46
    call print_al
2:  jmp 2b

guest HALT
    hlt
    jmp HALT

# There is no interrupt table to handle the exception.
guest TRIPLE_FAULT
    ud2

# Faults once the second vCPU is in an endless loop.
.set SECOND_VCPU_RUNS, 0x1000
guest FAULT_BESIDE_A_BUSY_VCPU
    lea rsi, [rip + 3f]
    call start_second_vcpu
2:  cmp byte ptr [SECOND_VCPU_RUNS], 0
    je 2b
    ud2
.code16
3:  mov byte ptr [SECOND_VCPU_RUNS], 1
    jmp 3b
.code64

guest PRINT_COMMAND_LINE
    mov esi, [rsi + 0x228]
2:  mov al, [rsi]
    test al, al
    jz HALT
    call print_al
    inc rsi
    jmp 2b

guest PRINT_INITRAMFS
    mov ecx, [rsi + 0x21c]
    mov esi, [rsi + 0x218]
    call print_bytes
    jmp HALT

# Writes and then reads a port, and the window of a disk that it does not have.
guest PROBE_NOTHING
    call map_devices
    xor eax, eax
    out 0x64, eax
    in eax, 0x64
    mov edi, eax
    call print_number
    mov ebx, DISK_WINDOW
    mov dword ptr [rbx], 0
    mov edi, [rbx]
    call print_number
    jmp HALT

# KVM cannot fetch an instruction where there is no memory, and gives up.
guest JUMP_TO_A_DEVICE
    call map_devices
    mov ebx, DISK_WINDOW
    jmp rbx

# The initramfs holds the MSR's number.
guest READ_MSR
    mov esi, [rsi + 0x218]
    mov ecx, [rsi]
    rdmsr
    mov edi, eax
    call print_number
    jmp HALT

.macro print_cpuid leaf, register
    mov eax, \leaf
    cpuid
    mov edi, \register
    call print_number
.endm

guest PRINT_FEATURES
    print_cpuid 1, ecx
    print_cpuid 0x80000001, ecx
    print_cpuid 0x40000001, eax
    jmp HALT

# Prints a dot at each interrupt of the TSC-deadline timer.
guest TICK
    call set_up_interrupts
    mov eax, LOCAL_APIC
    mov dword ptr [rax + 0x320], (2 << 17) + VECTOR
2:  rdtsc
    add eax, 100000000
    adc edx, 0
    mov ecx, 0x6e0
    wrmsr
    call await_interrupt
    mov al, 46
    call print_al
    jmp 2b

# The timer is in deadline mode with a deadline of zero, as it is just after it has expired.
guest WAIT_FOR_AN_UNARMED_TIMER
    call set_up_interrupts
    mov eax, LOCAL_APIC
    mov dword ptr [rax + 0x320], (2 << 17) + VECTOR
2:  call await_interrupt
    mov al, 46
    call print_al
    jmp 2b

# Writes to the 64 pages from number 64 on.
guest WRITE_PAGES
    mov edi, 0x40000
2:  mov [rdi], edi
    add edi, 0x1000
    cmp edi, 0x80000
    jb 2b
    jmp HALT
