//! The host's side of `code/counting.s`.

pub(crate) const CLONE_LINES: usize = 20;

/// Checks that the whole lines of `text` count up by one, and returns the last.
#[track_caller]
pub(crate) fn last_count(text: &str) -> u32 {
    let mut lines: Vec<&str> = text.split('\n').collect();
    lines.pop();
    // The console may have dropped the start of the first.
    let counts: Vec<u32> = lines[1..].iter().map(|n| u32::from_str_radix(n, 16).unwrap()).collect();
    assert!(counts.is_sorted_by(|a, b| a + 1 == *b), "the count jumps: {counts:?}");
    *counts.last().unwrap()
}
