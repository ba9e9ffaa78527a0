//! Splits a stream of output into log records.

/// A longer line is split, which keeps a full batch under what collectors accept.
const MAX_RECORD_BYTES: usize = 4 << 10;
/// After this many records, each takes as many lines as fit, so that heavy output makes few.
const MAX_SINGLE_LINES: usize = 500;

#[derive(Default)]
pub(crate) struct LineSplitter {
    unfinished: String,
    records: usize,
}

impl LineSplitter {
    pub(crate) fn add(&mut self, text: &str, mut emit: impl FnMut(&str)) {
        self.unfinished += text;
        let mut rest = self.unfinished.as_str();
        loop {
            let window = &rest[..rest.floor_char_boundary(MAX_RECORD_BYTES)];
            let is_full = window.len() < rest.len();
            let line_end = if self.records < MAX_SINGLE_LINES {
                window.find('\n')
            } else {
                window.rfind('\n').filter(|_| is_full)
            };
            let (record, skipped) = match line_end {
                Some(end) => (&window[..end], 1),
                None if is_full => (window, 0),
                None => break,
            };
            emit(record);
            self.records += 1;
            rest = &rest[record.len() + skipped..];
        }
        self.unfinished = rest.into();
    }

    pub(crate) fn finish(self, emit: impl FnOnce(&str)) {
        if !self.unfinished.is_empty() {
            emit(self.unfinished.strip_suffix('\n').unwrap_or(&self.unfinished));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(chunks: &[&str]) -> Vec<String> {
        let (mut lines, mut records) = (LineSplitter::default(), Vec::new());
        for chunk in chunks {
            lines.add(chunk, |record| records.push(record.into()));
        }
        lines.finish(|record| records.push(record.into()));
        records
    }

    #[test]
    fn a_record_is_a_line_however_it_arrives() {
        assert_eq!(records(&["a", "b\n\nc", "\n", "d"]), ["ab", "", "c", "d"]);
        let long = "☕".repeat(3000);
        let split = records(&[&long]);
        assert!(split.len() == 3 && split.concat() == long);
    }

    #[test]
    fn a_flood_of_lines_makes_few_records_and_loses_nothing() {
        let flood = records(&["y\n"; 100_000]);
        assert!(flood.len() < MAX_SINGLE_LINES + 50);
        assert_eq!(flood.join("\n") + "\n", "y\n".repeat(100_000));
    }
}
