//! Collects measurements and prints their percentiles.

use std::time::Instant;

#[derive(Default)]
pub(crate) struct Samples(Vec<(String, Vec<f64>)>);

/// The result of `work`, and the milliseconds that it took.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    let result = work();
    (result, started.elapsed().as_secs_f64() * 1000.0)
}

impl Samples {
    pub(crate) fn add(&mut self, name: &str, value: f64) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, values)) => values.insert(values.partition_point(|it| *it < value), value),
            None => self.0.push((name.into(), vec![value])),
        }
    }

    pub(crate) fn print(&self) {
        println!("\n{:<48} {:>10} {:>10} {:>8}", "ms, unless a count", "p50", "p99", "samples");
        for (name, values) in &self.0 {
            let [p50, p99] = [50, 99].map(|rank| percentile(values, rank));
            let digits = if p50 < 1000.0 { 2 } else { 0 };
            println!("{name:<48} {p50:>10.digits$} {p99:>10.digits$} {:>8}", values.len());
        }
        println!();
    }

    pub(crate) fn compare(&self, ours: &str, theirs: &str) {
        let median = |name| self.0.iter().find(|it| it.0 == name).map(|it| percentile(&it.1, 50));
        if let (Some(fast), Some(slow)) = (median(ours), median(theirs)) {
            println!("\"{ours}\" is {:.2} times as fast as \"{theirs}\"", slow / fast);
        }
    }
}

/// By nearest rank.
fn percentile(sorted: &[f64], rank: usize) -> f64 {
    sorted[(sorted.len() * rank).div_ceil(100) - 1]
}
