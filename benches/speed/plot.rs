//! Draws every timed row on one logarithmic axis: a dot at p50, and a line from there to p99.

use oncevm_test_support::samples::{Row, Samples, rounded};

const LABELS_WIDTH: f64 = 380.0;
const DECADE_WIDTH: f64 = 90.0;
const ROW_HEIGHT: f64 = 20.0;
const TOP: f64 = 80.0;
/// Powers of ten, in milliseconds.
const DECADES: std::ops::RangeInclusive<i32> = -2..=5;
const OURS: &str = "#0b62a4";
const THEIRS: &str = "#b35c00";
/// How the names of the rows that oncevm is compared with begin.
const PEERS: [&str; 3] = ["Firecracker", "bare ", "go build"];

pub(crate) fn svg(host: &str, samples: &Samples) -> String {
    let rows: Vec<&Row> = samples.0.iter().filter(|row| row.unit == "ms").collect();
    let (width, bottom) = (x(10f64.powi(*DECADES.end())) + 60.0, y(rows.len()));
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {}" {}>"#,
            bottom + 10.0,
            r#"font-family="sans-serif" font-size="12""#,
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(10.0, 18.0, "start", "black", host),
        text(10.0, 38.0, "start", OURS, "oncevm, in milliseconds: a dot at p50, a line to p99"),
        text(LABELS_WIDTH, 38.0, "start", THEIRS, "What it is compared with"),
    ];
    for power in DECADES {
        let tick = 10f64.powi(power);
        parts.push(line([x(tick), TOP - 12.0, x(tick), bottom], "#ddd"));
        parts.push(text(x(tick), TOP - 18.0, "middle", "black", &tick.to_string()));
    }
    for (index, row) in rows.iter().enumerate() {
        let colour = if PEERS.iter().any(|it| row.name.starts_with(it)) { THEIRS } else { OURS };
        let (median, y) = (row.percentile(50), y(index));
        let (from, to) = (x(median), x(row.percentile(99)));
        parts.push(text(LABELS_WIDTH - 10.0, y + 4.0, "end", colour, &row.name));
        parts.push(line([from, y, to, y], colour));
        parts.push(format!(r#"<circle cx="{from:.1}" cy="{y}" r="4" fill="{colour}"/>"#));
        parts.push(text(to + 8.0, y + 4.0, "start", colour, &rounded(median)));
    }
    parts.join("\n") + "\n</svg>\n"
}

fn x(milliseconds: f64) -> f64 {
    let [min, max] = [*DECADES.start(), *DECADES.end()].map(f64::from);
    LABELS_WIDTH + (milliseconds.log10().clamp(min, max) - min) * DECADE_WIDTH
}

fn y(row: usize) -> f64 {
    TOP + row as f64 * ROW_HEIGHT
}

fn line([x1, y1, x2, y2]: [f64; 4], colour: &str) -> String {
    format!(r#"<line x1="{x1:.1}" y1="{y1}" x2="{x2:.1}" y2="{y2}" stroke="{colour}"/>"#)
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}
