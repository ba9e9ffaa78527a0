"""Reseeds generators from a signal handler in machine code.

A Python handler runs only on the main thread, so another thread could draw a number first. A native
handler runs on each thread before its next instruction. The images have no compiler, hence the hex.
"""

from __future__ import annotations

import sys
from posix import register_at_fork, sched_yield

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SIGURG = sys.modules["_signal"].SIGURG
PAGE, WORD, INT_MASK = 4096, 8, 0xFFFFFFFF
READ_WRITE, READ_EXECUTE, PRIVATE_ANONYMOUS = 3, 5, 0x22

# The page after the code holds these words. Each slot has the address of a Mersenne Twister's
# state or 0, and the address and the value of a word that must not have changed.
RUNNING, NEXT_HANDLER, SLOTS = 0, 1, 2
SLOT_COUNT = 160
RAND_METHOD = SLOTS + 3 * SLOT_COUNT

# fmt: off
HANDLER = bytes.fromhex(
    "4c8d15f90f0000"  #        lea   r10, [the next page]
    "f049ff02"        #        lock inc qword [r10]          RUNNING
    "4d8d4210"        #        lea   r8, [r10 + 16]          SLOTS
    "41b9a0000000"    #        mov   r9d, 160                SLOT_COUNT
    "498b38"          # slot:  mov   rdi, [r8]
    "4885ff"          #        test  rdi, rdi
    "741b"            #        jz    next
    "498b4008"        #        mov   rax, [r8 + 8]
    "488b00"          #        mov   rax, [rax]
    "493b4010"        #        cmp   rax, [r8 + 16]
    "750e"            #        jne   next
    "bec0090000"      #        mov   esi, 624 * 4
    "31d2"            #        xor   edx, edx
    "b83e010000"      #        mov   eax, SYS_getrandom
    "0f05"            #        syscall
    "4983c018"        # next:  add   r8, 24
    "41ffc9"          #        dec   r9d
    "75d4"            #        jnz   slot
    "f049ff0a"        #        lock dec qword [r10]
    "bf17000000"      #        mov   edi, SIGURG
    "41ff6208"        #        jmp   [r10 + 8]               NEXT_HANDLER
)
# int fill(unsigned char *buffer, int length), which returns 1 for success.
FILL = bytes.fromhex(
    "4863f6"          #        movsxd rsi, esi
    "4885f6"          # more:  test  rsi, rsi
    "7e1d"            #        jle   SUCCEED
    "31d2"            #        xor   edx, edx
    "b83e010000"      #        mov   eax, SYS_getrandom
    "0f05"            #        syscall
    "4883f8fc"        #        cmp   rax, -EINTR
    "74ec"            #        je    more
    "4801c7"          #        add   rdi, rax
    "4829c6"          #        sub   rsi, rax
    "4885c0"          #        test  rax, rax
    "79e1"            #        jns   more
    "31c0"            #        xor   eax, eax
    "c3"              #        ret
)
SUCCEED = bytes.fromhex(
    "b801000000"      #        mov   eax, 1
    "c3"              #        ret
)
# fmt: on


class Native:
    """C's functions and memory, through `_ctypes`. `ctypes` could import a project's struct.py."""

    def __init__(self, ctypes: Any) -> None:
        self.ctypes = ctypes
        self.word: Any = type("Word", (ctypes._SimpleCData,), {"_type_": "l"})
        flags = ctypes.FUNCFLAG_CDECL | ctypes.FUNCFLAG_PYTHONAPI
        signature = {"_flags_": flags, "_restype_": self.word}
        self.function: Any = type("Function", (ctypes.CFuncPtr,), signature)

    def call(self, name: str, *arguments: int | bytes, library: str | None = None) -> int:
        function = self.function(self.ctypes.dlsym(self.ctypes.dlopen(library), name))
        return int(function(*(self.word(it) if isinstance(it, int) else it for it in arguments)))

    def words(self, address: int, count: int) -> Any:
        return (self.word * count).from_address(address)

    def numpy_state_address(self, generator: Any) -> int:
        """Where a bit generator has its state. A Mersenne Twister's begins with its 624 words."""
        fields = self.call("PyCapsule_GetPointer", id(generator.capsule), b"BitGenerator")
        return int(self.words(fields, 1)[0])


class NativeRandom:
    def __init__(self, ctypes: Any) -> None:
        self.native = native = Native(ctypes)
        # It is never unmapped, since OpenSSL uses it until the process ends.
        self.code = native.call("mmap", 0, 2 * PAGE, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)
        if self.code == -1:
            raise MemoryError
        code = HANDLER + FILL + SUCCEED
        native.call("memmove", self.code, code, len(code))
        if native.call("mprotect", self.code, PAGE, READ_EXECUTE) & INT_MASK:
            raise OSError("cannot make the handler of SIGURG executable")
        self.words = native.words(self.code + PAGE, PAGE // WORD)
        self.free = [SLOTS + 3 * it for it in range(SLOT_COUNT)]
        self.slots: dict[int, int] = {}
        register_at_fork(after_in_child=lambda: self.words.__setitem__(RUNNING, 0))
        self.words[NEXT_HANDLER] = native.call("PyOS_getsig", SIGURG)
        # 0 and 1 are SIG_DFL and SIG_IGN, which the program has asked for.
        if self.words[NEXT_HANDLER] > 1:
            native.call("PyOS_setsig", SIGURG, self.code)

    def add(self, key: int, state: int, unchanged: int) -> None:
        """Makes the handler fill `state` for as long as the word at `unchanged` keeps its value."""
        try:
            slot = self.slots[key] = self.free.pop()
        except IndexError:
            # The handler in Python still renews it.
            return
        self.words[slot + 1] = unchanged
        self.words[slot + 2] = self.native.words(unchanged, 1)[0]
        self.words[slot] = state

    def remove(self, key: int) -> None:
        """Once it returns, no handler will write to that state."""
        if slot := self.slots.pop(key, None):
            self.words[slot] = 0
            while self.words[RUNNING]:
                sched_yield()
            self.free.append(slot)

    def add_numpy(self, key: int, generator: Any) -> None:
        """Seeding it drops its seed sequence, and the handler then leaves it alone."""
        count = type(generator).__basicsize__ // WORD
        fields = list(self.native.words(id(generator), count))
        sequence = id(generator) + WORD * fields.index(id(generator._seed_seq))
        self.add(key, self.native.numpy_state_address(generator), sequence)

    def replace_openssl_generator(self, ssl: Any) -> None:
        """OpenSSL then asks the kernel each time, and has no state for copies to share."""
        fill = self.code + len(HANDLER)
        succeed = fill + len(FILL)
        # seed, bytes, cleanup, add, pseudorand and status
        self.words[RAND_METHOD : RAND_METHOD + 6] = succeed, fill, 0, succeed, fill, succeed
        method = self.code + PAGE + WORD * RAND_METHOD
        self.native.call("RAND_set_rand_method", method, library=getattr(ssl, "__file__", None))
