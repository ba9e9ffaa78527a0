//! Parsers for the values of flags.

use std::time::Duration;

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.to_ascii_lowercase();
    let (number, seconds) = [("ms", 0.001), ("s", 1.0), ("m", 60.0)]
        .into_iter()
        .find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))
        .unwrap_or((&text, 1.0));
    let number: Option<f64> = number.trim().parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number * seconds).ok())
        .ok_or("write a time such as 2, 1.5s, 500ms or 10m")
}

/// A bare number is MiB, and the units are binary however they are spelled.
pub(crate) fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit {
        "" | "m" | "mb" | "mi" | "mib" => Some(1.0),
        "g" | "gb" | "gi" | "gib" => Some(1024.0),
        _ => None,
    };
    let mib = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    mib.filter(|mib| mib.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(mib))
        .map(|mib| mib as u32)
        .ok_or("write a whole number of MiB, such as 512, 512M, 1.5G or 8G")
}

/// Returns the host's port and the guest's.
pub(crate) fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (host, guest) = text.split_once(':').unwrap_or((text, text));
    let both = host.parse().ok().zip(guest.parse().ok().filter(|port| *port > 0));
    both.ok_or("write a port such as 8000, or the host's and the guest's such as 8080:80")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_any_usual_spelling_and_is_never_rounded() {
        let sizes = ["2048", "2048m", "2G", "2 GiB", "2gb", "2Gi", "2.0G"];
        assert_eq!(sizes.map(mebibytes), [Ok(2048); 7]);
        for wrong in ["", "G", "-1G", "0.1G", "2T", "1e3", "nan", "99999999G"] {
            assert!(mebibytes(wrong).is_err(), "{wrong}");
        }
    }
}
