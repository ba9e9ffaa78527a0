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

/// Returns the host's port and the guest's.
pub(crate) fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (host, guest) = text.split_once(':').unwrap_or((text, text));
    let both = host.parse().ok().zip(guest.parse().ok().filter(|port| *port > 0));
    both.ok_or("write a port such as 8000, or the host's and the guest's such as 8080:80")
}
