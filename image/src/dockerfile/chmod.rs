//! The value of `--chmod`.

/// The mode that `change` gives a file which has `mode`. It is octal, or symbolic as for `chmod`.
pub(crate) fn apply(change: &str, mut mode: u32, is_dir: bool) -> Result<u32, String> {
    let malformed = || format!("--chmod={change} is not a mode such as 755 or u+x,go-w");
    if change.starts_with(|c: char| c.is_ascii_digit()) {
        return u32::from_str_radix(change, 8)
            .ok()
            .filter(|it| *it <= 0o7777)
            .ok_or_else(malformed);
    }
    for clause in change.split(',') {
        let (who, mut rest) = clause.split_at(clause.find(['+', '-', '=']).ok_or_else(malformed)?);
        let mut mask = if who.is_empty() { 0o7777 } else { 0 };
        for class in who.chars() {
            mask |= match class {
                'u' => 0o4700,
                'g' => 0o2070,
                'o' => 0o1007,
                'a' => 0o7777,
                _ => return Err(malformed()),
            };
        }
        while let Some((operator, after)) = rest.split_at_checked(1) {
            let (letters, next) =
                after.split_at(after.find(['+', '-', '=']).unwrap_or(after.len()));
            let mut bits = 0;
            for letter in letters.chars() {
                bits |= match letter {
                    'r' => 0o444,
                    'w' => 0o222,
                    'X' if !is_dir && mode & 0o111 == 0 => 0,
                    'x' | 'X' => 0o111,
                    's' => 0o6000,
                    't' => 0o1000,
                    'u' => (mode >> 6 & 7) * 0o111,
                    'g' => (mode >> 3 & 7) * 0o111,
                    'o' => (mode & 7) * 0o111,
                    _ => return Err(malformed()),
                };
            }
            mode = match operator {
                "+" => mode | bits & mask,
                "-" => mode & !(bits & mask),
                _ => mode & !mask | bits & mask,
            };
            rest = next;
        }
    }
    Ok(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_are_octal_or_symbolic() {
        for (change, before, is_dir, after) in [
            ("0755", 0o600, false, 0o755),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o-r+t,u+s", 0o744, false, 0o5770),
        ] {
            assert_eq!(apply(change, before, is_dir), Ok(after), "{change}");
        }
        for malformed in ["", "888", "17777", "rwx", "z+x", "u+é"] {
            assert!(apply(malformed, 0, false).is_err(), "{malformed}");
        }
    }
}
