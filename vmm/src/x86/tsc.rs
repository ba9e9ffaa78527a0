//! Carries a guest's TSC frequency and its timer over a restore.

use std::io;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

/// Linux measures the frequency anew at each boot. A guest keeps time with kvm-clock, so a smaller
/// difference only makes its timers as much early or late.
const TOLERANCE_PER_MILLE: u64 = 5;

pub(crate) fn is_same_frequency(saved_khz: u32, host_khz: u32) -> bool {
    u64::from(saved_khz.abs_diff(host_khz)) * 1000 <= u64::from(host_khz) * TOLERANCE_PER_MILLE
}

/// A quick estimate of this host's frequency. Asking KVM takes a VM, and up to 15 ms to close it.
#[allow(unsafe_code)]
pub(crate) fn estimate_khz() -> u32 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let read = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
    let (began, first) = read();
    while began.elapsed() < Duration::from_micros(300) {}
    let (ended, last) = read();
    (last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0) as u32
}

/// A guest reads the frequency only as it boots, so a clone must have the same one.
pub(crate) fn set_frequency(vcpu: &VcpuFd, saved_khz: u32) -> io::Result<()> {
    if is_same_frequency(saved_khz, vcpu.get_tsc_khz()?) {
        return Ok(());
    }
    Ok(vcpu.set_tsc_khz(saved_khz)?)
}

/// The deadline that is as far from `now` as the saved one was from the saved TSC.
///
/// One that had passed fires at once. So does zero: KVM clears the deadline when the timer
/// expires, and its interrupt is not in the saved state until the vCPU has run again.
pub(crate) fn deadline_after_restore(saved_deadline: u64, saved_tsc: u64, now: u64) -> u64 {
    now.saturating_add(saved_deadline.saturating_sub(saved_tsc)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_keeps_its_distance_and_one_that_is_zero_or_past_is_now() {
        let deadlines = [1500, 1000, 400, 0].map(|it| deadline_after_restore(it, 1000, 70));
        assert_eq!(deadlines, [570, 70, 70, 70]);
        assert_eq!(deadline_after_restore(0, 0, 0), 1);
    }

    #[test]
    fn a_new_measurement_is_the_same_frequency_and_another_clock_is_not() {
        let saved = [2_599_998, 2_593_906, 2_500_000, 2_700_000, 0];
        assert_eq!(
            saved.map(|it| is_same_frequency(it, 2_600_000)),
            [true, true, false, false, false]
        );
    }
}
