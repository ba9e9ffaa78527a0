//! Collects measurements and prints their percentiles.

use std::time::Instant;

/// The sorted samples of one measurement.
pub struct Row {
    pub name: String,
    pub unit: &'static str,
    pub values: Vec<f64>,
}

#[derive(Default)]
pub struct Samples(pub Vec<Row>);

/// The result of `work`, and the milliseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    let result = work();
    (result, started.elapsed().as_secs_f64() * 1000.0)
}

/// Formats with three significant digits, or as a whole number.
pub fn rounded(value: f64) -> String {
    let digits = [100.0, 10.0, 1.0].iter().take_while(|limit| value < **limit).count();
    format!("{value:.digits$}")
}

impl Row {
    /// The nearest-rank percentile.
    pub fn percentile(&self, rank: usize) -> f64 {
        self.values[(self.values.len() * rank).div_ceil(100) - 1]
    }
}

impl Samples {
    pub fn add(&mut self, name: &str, milliseconds: f64) {
        self.add_in("ms", name, milliseconds);
    }

    pub fn add_in(&mut self, unit: &'static str, name: &str, value: f64) {
        match self.0.iter_mut().find(|row| row.name == name) {
            Some(Row { values, .. }) => {
                values.insert(values.partition_point(|it| *it < value), value);
            }
            None => self.0.push(Row { name: name.into(), unit, values: vec![value] }),
        }
    }

    pub fn percentile(&self, name: &str, rank: usize) -> Option<f64> {
        self.0.iter().find(|row| row.name == name).map(|row| row.percentile(rank))
    }

    pub fn print(&self) {
        println!("\n{:<60} {:>8} {:>8} {:<7} {:>7}", "", "p50", "p99", "", "samples");
        for row @ Row { name, unit, values } in &self.0 {
            let [p50, p99] = [50, 99].map(|rank| rounded(row.percentile(rank)));
            println!("{name:<60} {p50:>8} {p99:>8} {unit:<7} {:>7}", values.len());
        }
        println!();
    }
}
