//! The figures that the project aims for, and how each follows from the samples.

use oncevm_test_support::samples::Samples;

use self::Figure::{Median, Ratio, Tail, TailRatio};
use self::Goal::{AtLeast, AtMost};
use crate::requests::WITH_DIFF;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostKind {
    Software,
    AmdRig,
    IntelRig,
    Hardware,
}

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

enum Figure {
    Median(&'static str),
    /// The median of the first row over that of the second.
    Ratio(&'static str, &'static str),
    /// p99 over p50.
    Tail(&'static str),
    /// p99 of the first row over the median of the second.
    TailRatio(&'static str, &'static str),
}

pub(crate) struct Target {
    pub(crate) name: &'static str,
    figure: Figure,
    /// In the order of [`HostKind`].
    goals: [Option<Goal>; 4],
}

const fn everywhere(name: &'static str, figure: Figure, goal: Goal) -> Target {
    Target { name, figure, goals: [Some(goal); 4] }
}

const fn on_software_kvm(name: &'static str, figure: Figure, goal: Goal) -> Target {
    Target { name, figure, goals: [Some(goal), None, None, None] }
}

const fn in_the_intel_rig(name: &'static str, figure: Figure, goal: Goal) -> Target {
    Target { name, figure, goals: [None, None, Some(goal), None] }
}

const fn against_bare(name: &'static str, figure: Figure) -> Target {
    Target { name, figure, goals: [Some(AtMost(3.0)), Some(AtMost(0.5)), Some(AtMost(0.04)), None] }
}

pub(crate) const TARGETS: &[Target] = &[
    in_the_intel_rig(
        "A sustained Python run, times the bare interpreter",
        Ratio("a core's time for each of the sustained Python runs", "bare Python"),
        AtMost(0.25),
    ),
    in_the_intel_rig(
        "KVM's page faults in a pooled Python run",
        Median("page faults that KVM took in a Python run"),
        AtMost(50.0),
    ),
    Target {
        name: "Python with no pool, times faster than on Firecracker",
        figure: Ratio("Firecracker: load, resume and run Python", "Python, no pool"),
        goals: [Some(AtLeast(1.3)), None, Some(AtLeast(3.0)), None],
    },
    on_software_kvm(
        "Restore at 256 MiB, times faster than Firecracker",
        Ratio("Firecracker: load and resume, 256 MiB", "restore into a VM made ahead, 256 MiB"),
        AtLeast(12.0),
    ),
    on_software_kvm(
        "Restore at 2 GiB, times faster than Firecracker",
        Ratio("Firecracker: load and resume, 2 GiB", "restore into a VM made ahead, 2 GiB"),
        AtLeast(12.0),
    ),
    everywhere(
        "Restore's p99 at 256 MiB, times its p50",
        Tail("restore in process, 256 MiB"),
        AtMost(3.0),
    ),
    everywhere(
        "Restore's p99 at 256 MiB, times Firecracker's p50",
        TailRatio("restore in process, 256 MiB", "Firecracker: load and resume, 256 MiB"),
        AtMost(1.0),
    ),
    everywhere(
        "Restore's p99 at 2 GiB, times its p50",
        Tail("restore in process, 2 GiB"),
        AtMost(3.0),
    ),
    everywhere(
        "Restore's p99 at 2 GiB, times Firecracker's p50",
        TailRatio("restore in process, 2 GiB", "Firecracker: load and resume, 2 GiB"),
        AtMost(1.0),
    ),
    everywhere(
        "Confined worker and restore, times faster than Firecracker",
        Ratio(
            "Firecracker: start, load and resume, 256 MiB",
            "restore in a confined worker made ahead, 256 MiB",
        ),
        AtLeast(6.0),
    ),
    everywhere(
        "Take from the pool, times faster than Firecracker",
        Ratio("Firecracker: load and resume, 256 MiB", "take a VM from the pool, 256 MiB"),
        AtLeast(40.0),
    ),
    against_bare("Python, times the bare interpreter", Ratio("Python", "bare Python")),
    against_bare("Node, times the bare interpreter", Ratio("Node", "bare Node")),
    against_bare("Ruby, times the bare interpreter", Ratio("Ruby", "bare Ruby")),
    everywhere("bash, times Python's run", Ratio("bash", "Python"), AtMost(3.0)),
    on_software_kvm(
        "Emulated instructions in a Python run",
        Median("instructions that KVM emulated in a Python run"),
        AtMost(15_000.0),
    ),
    on_software_kvm(
        "Emulated instructions in joining the pool",
        Median("the same before it, while the VM joined the pool"),
        AtMost(15_000.0),
    ),
    on_software_kvm(
        "A realistic function, times the bare interpreter",
        Ratio("realistic function", "bare realistic function"),
        AtMost(3.0),
    ),
    Target {
        name: "A new Go function, times faster than go build",
        figure: Ratio("go build and run, in the same guest", "a new Go function"),
        goals: [None, Some(AtLeast(3.0)), None, None],
    },
    everywhere(
        "A C++ case, times a pooled Python run",
        Ratio("a C++ case, one at a time", "a+b in Python, from the pool"),
        AtMost(1.5),
    ),
    everywhere(
        "200 Python cases, times 200 plain runs",
        Ratio("200 Python cases as a batch", "200 Python cases as plain runs"),
        AtMost(1.2),
    ),
    everywhere(
        "200 C++ cases, times faster than compiling for each",
        Ratio(
            "200 C++ cases compiled each time, scaled up",
            "200 C++ cases as a batch, with compiling",
        ),
        AtLeast(50.0),
    ),
    on_software_kvm(
        "A CPU-bound loop, times the host",
        Ratio("CPU-bound loop", "bare CPU-bound loop"),
        AtMost(1.1),
    ),
    everywhere(
        "Private MiB of a waiting VM",
        Median("private memory of a waiting VM and its worker"),
        AtMost(2.0),
    ),
    everywhere(
        "MiB for each sandbox that has used pandas",
        Median("all that a sandbox with pandas costs the host"),
        AtMost(15.0),
    ),
    on_software_kvm("VMs alive at once", Median("VMs alive at once"), AtLeast(1000.0)),
    everywhere(
        "A copy of a sandbox, times a restore",
        Ratio("start a copy", "start a sandbox"),
        AtMost(2.0),
    ),
    on_software_kvm(
        "Milliseconds to pause after 10 MB",
        Median("pause after 10 MB of memory, 256 MiB"),
        AtMost(39.0),
    ),
    everywhere(
        "Resuming, times a restore",
        Ratio("resume after 10 MB of memory, 256 MiB", "restore before 10 MB of memory, 256 MiB"),
        AtMost(2.0),
    ),
    everywhere(
        "pandas from a volume, times a run without",
        Ratio("pandas, from a pool", "no packages, from a pool"),
        AtMost(1.1),
    ),
    everywhere(
        "The same with no pool",
        Ratio("pandas, no pool", "no packages, no pool"),
        AtMost(1.1),
    ),
    everywhere(
        "pandas in python-data, times sooner than a cold start",
        Ratio("python-data: a sum, cold", "python-data: a sum"),
        AtLeast(20.0),
    ),
    on_software_kvm(
        "A later cell of a sandbox, times Python from a pool",
        Ratio("a later cell of a sandbox, python", "Python"),
        AtMost(0.5),
    ),
    on_software_kvm(
        "A run with one small file and a diff, times one without",
        Ratio(WITH_DIFF, "Python"),
        AtMost(3.0),
    ),
    on_software_kvm(
        "A run with an unused grant, times one without",
        Ratio("Python with an unused grant, no pool", "Python with no grant, no pool"),
        AtMost(1.1),
    ),
    on_software_kvm(
        "A host call's round trip, times Python from a pool",
        Ratio("a host call's round trip", "Python"),
        AtMost(0.7),
    ),
    everywhere("Python's p99, times its p50", Tail("Python"), AtMost(2.0)),
    everywhere(
        "Cold boot to init, times Firecracker's",
        Ratio("cold boot to init", "Firecracker: cold boot to init"),
        AtMost(1.0),
    ),
];

impl HostKind {
    pub(crate) fn name(self) -> &'static str {
        ["software-kvm", "amd-rig", "intel-rig", "hardware-kvm"][self as usize]
    }
}

impl Target {
    /// `None` if a row that it needs was not measured.
    pub(crate) fn value(&self, samples: &Samples) -> Option<f64> {
        let median = |name| samples.percentile(name, 50);
        match self.figure {
            Median(name) => median(name),
            Ratio(first, second) => Some(median(first)? / median(second)?),
            Tail(name) => Some(samples.percentile(name, 99)? / median(name)?),
            TailRatio(first, second) => Some(samples.percentile(first, 99)? / median(second)?),
        }
    }

    pub(crate) fn goal(&self, kind: HostKind) -> Option<Goal> {
        self.goals[kind as usize]
    }
}

impl Goal {
    pub(crate) fn is_met_by(self, value: f64) -> bool {
        match self {
            AtLeast(min) => value >= min,
            AtMost(max) => value <= max,
        }
    }
}

impl std::fmt::Display for Goal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            AtLeast(min) => write!(formatter, "at least {min}"),
            AtMost(max) => write!(formatter, "at most {max}"),
        }
    }
}
