//! The size of a job's or a sandbox's VM.

use oncevm_image::{Image, Machine as ImageMachine};
use serde::{Deserialize, Serialize};

use crate::{Ceilings, Error};

/// For the guest's kernel, its agent and a runner's spare memory.
const SYSTEM_MIB: u64 = 64;

/// The size of a VM. What a request leaves out is as its image has it.
///
/// The first use of a size boots the image to make a snapshot, which is kept for later ones.
///
/// ```no_run
/// use oncevm_executor::{Executor, Job, Machine};
///
/// let job = Job::new("python", "len(bytearray(3 << 30))");
/// Executor::builder().start()?.run(job.machine(Machine::new().memory_mib(4096).vcpus(2)))?;
/// # Ok::<(), oncevm_executor::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(description = "The size of a VM. What a request leaves out is as its image has it.")
)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct Machine {
    /// Its memory. What the guest never touches costs the host nothing.
    #[cfg_attr(feature = "schema", schemars(range(min = 64, max = 65_536)))]
    pub memory_mib: Option<u32>,
    /// Its processors.
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = 32)))]
    pub vcpus: Option<u32>,
    /// The scratch disk that holds what the guest writes. Without one, its memory holds that.
    #[cfg_attr(feature = "schema", schemars(range(min = 16, max = 65_536)))]
    pub disk_mib: Option<u32>,
}

impl Machine {
    /// The image's own size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the memory, from 64 MiB to 64 GiB.
    pub fn memory_mib(self, mib: u32) -> Self {
        Self { memory_mib: Some(mib), ..self }
    }

    /// Sets the number of processors, from 1 to 32.
    pub fn vcpus(self, count: u32) -> Self {
        Self { vcpus: Some(count), ..self }
    }

    /// Sets the size of the scratch disk, from 16 MiB to 64 GiB. An image that has none gets one.
    pub fn disk_mib(self, mib: u32) -> Self {
        Self { disk_mib: Some(mib), ..self }
    }

    pub(crate) fn of(image: &Image) -> Self {
        let ImageMachine { memory_mib, vcpus, scratch_mib, .. } = image.recipe().machine;
        Self { memory_mib: Some(memory_mib), vcpus: Some(vcpus.into()), disk_mib: scratch_mib }
    }

    /// Takes from `other` what this one leaves out.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            memory_mib: self.memory_mib.or(other.memory_mib),
            vcpus: self.vcpus.or(other.vcpus),
            disk_mib: self.disk_mib.or(other.disk_mib),
        }
    }

    fn fields(self) -> [(&'static str, Option<u32>); 3] {
        [
            ("machine.memory_mib", self.memory_mib),
            ("machine.vcpus", self.vcpus),
            ("machine.disk_mib", self.disk_mib),
        ]
    }

    /// Checks what holds for every image and tenant, so that such a mistake starts no build.
    pub(crate) fn check(self) -> Result<(), Error> {
        let ranges = [ImageMachine::MEMORY_MIB, ImageMachine::VCPUS, ImageMachine::SCRATCH_MIB];
        for ((field, value), range) in self.fields().into_iter().zip(ranges) {
            if let Some(value) = value.filter(|it| !range.contains(it)) {
                let (min, max) = range.into_inner();
                return Err(Error::invalid(field, format!("{value} is not from {min} to {max}")));
            }
        }
        Ok(())
    }

    /// Grows it until a program can reach its memory limit. Few sizes mean few snapshots.
    pub(crate) fn fit(self, limit_mib: u32, ceilings: &Ceilings, own: Self) -> Result<Self, Error> {
        let (limit, own) = (u64::from(limit_mib), u64::from(own.memory_mib.unwrap_or(0)));
        let largest = ceilings.memory_mib.min((*ImageMachine::MEMORY_MIB.end()).into());
        // A JVM gives its heap two thirds of the machine.
        let wanted = limit + limit / 2 + SYSTEM_MIB;
        let grown =
            if wanted <= own { own } else { wanted.next_power_of_two().min(largest).max(own) };
        let mib = self.memory_mib.unwrap_or(grown as u32);
        if limit + SYSTEM_MIB > mib.into() {
            let bound =
                if self.memory_mib.is_some() { "the machine has" } else { "a machine may have" };
            let problem = format!(
                "{limit} MiB and {SYSTEM_MIB} for the guest's system is more than the {mib} that {bound}"
            );
            return Err(Error::invalid("limits.memory_mib", problem));
        }
        Ok(self.memory_mib(mib))
    }

    /// The operator chose the image's `own` size, so that much is always allowed.
    pub(crate) fn check_ceilings(self, ceilings: &Ceilings, own: Self) -> Result<(), Error> {
        let ceilings = [ceilings.memory_mib, ceilings.vcpus, ceilings.disk_mib];
        let limits = own.fields().into_iter().zip(ceilings);
        for ((field, value), ((_, own), ceiling)) in self.fields().into_iter().zip(limits) {
            let ceiling = ceiling.max(own.unwrap_or(0).into());
            if let Some(value) = value.filter(|it| u64::from(*it) > ceiling) {
                let problem = format!("{value} is above the ceiling of {ceiling}");
                return Err(Error::invalid(field, problem));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_grows_to_hold_the_memory_limit_unless_it_was_sized() {
        let (new, own) = (Machine::new(), Machine::new().memory_mib(256));
        let fit = |it: Machine, limit| it.fit(limit, &Ceilings::default(), own);
        let sizes = [1, 128, 256, 1024, 8000].map(|limit| fit(new, limit).unwrap().memory_mib);
        assert_eq!(sizes, [256, 256, 512, 2048, 8192].map(Some));
        assert_eq!(fit(new.memory_mib(320), 256).unwrap(), new.memory_mib(320));
        for (machine, limit) in [(new.memory_mib(256), 256), (new, 8192), (new, u32::MAX)] {
            assert!(fit(machine, limit).unwrap_err().to_string().starts_with("limits.memory_mib"));
        }
    }

    #[test]
    fn a_size_is_refused_by_its_field_unless_the_image_has_as_much() {
        let (new, ceilings) = (Machine::new(), Ceilings::default());
        let own = new.memory_mib(16_384).vcpus(1);
        let check = |it: Machine| it.check().and_then(|()| it.check_ceilings(&ceilings, own));
        for (machine, error) in [
            (new.memory_mib(63), "machine.memory_mib: 63 is not from 64 to 65536"),
            (new.vcpus(257), "machine.vcpus: 257 is not from 1 to 32"),
            (new.disk_mib(0), "machine.disk_mib: 0 is not from 16 to 65536"),
            (new.memory_mib(16_385), "machine.memory_mib: 16385 is above the ceiling of 16384"),
            (new.vcpus(9), "machine.vcpus: 9 is above the ceiling of 8"),
            (new.disk_mib(65_536), "machine.disk_mib: 65536 is above the ceiling of 32768"),
        ] {
            assert_eq!(check(machine).unwrap_err().to_string(), error);
        }
        check(new.memory_mib(16_384).vcpus(8).disk_mib(32_768)).unwrap();
    }
}
