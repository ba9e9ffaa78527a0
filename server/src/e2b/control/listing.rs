//! Lists a tenant's sandboxes.

use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::extract::State;
use percent_encoding::percent_decode_str;

use super::description::Description;
use super::page::{page, parameter};
use crate::caller::Caller;
use crate::e2b::wire::Answer;
use crate::http::{Problem, Query};
use crate::lifecycle;
use crate::service::Shared;

pub(super) const PARAMETERS: [&str; 7] =
    ["metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"];

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Answer {
    let [metadata, states, template, after] =
        ["metadata", "state", "template", "startedAfter"].map(|name| parameter(&query, name));
    // Clients encode each name and value once more than a query string needs.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = metadata.unwrap_or_default();
    let pairs = form_urlencoded::parse(metadata.as_bytes());
    let metadata = Vec::from_iter(pairs.map(|(name, value)| (decode(&name), decode(&value))));
    let states = Vec::from_iter(states.as_deref().unwrap_or("running,paused").split(','));
    if states.iter().any(|it| !matches!(*it, "running" | "paused")) {
        return Err(Problem::invalid("state", "it must be running, paused or both"));
    }
    let after = after.as_deref().map(parse_time).transpose()?;
    let is_wanted = |it: &Description| {
        states.contains(&it.state())
            && template.as_ref().is_none_or(|name| *name == it.template)
            && after.is_none_or(|time| it.started_at >= time)
            && metadata.iter().all(|(name, value)| it.metadata.get(name) == Some(value))
    };
    let all = lifecycle::list(service, caller.clone()).await?.into_iter().map(Description::from);
    page(
        &caller,
        &query,
        all.filter(is_wanted).map(|it| (it.started_at, it.id.clone(), it.listed())),
    )
}

fn parse_time(text: &str) -> Result<SystemTime, Problem> {
    let parse = || {
        let Some((local, zone)) = text
            .len()
            .checked_sub(6)
            .and_then(|at| text.split_at_checked(at))
            .filter(|it| it.1.starts_with(['+', '-']))
        else {
            return humantime::parse_rfc3339(text).ok();
        };
        let (local, (hours, minutes)) =
            (humantime::parse_rfc3339_weak(local).ok()?, zone[1..].split_once(':')?);
        let offset = Duration::from_secs(
            3600 * hours.parse::<u64>().ok()? + 60 * minutes.parse::<u64>().ok()?,
        );
        if zone.starts_with('+') { local.checked_sub(offset) } else { local.checked_add(offset) }
    };
    parse().ok_or_else(|| Problem::invalid("startedAfter", "it must be a time in RFC 3339 form"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_be_in_any_zone() {
        let times = [
            "2027-01-02T03:04:05.5Z",
            "2027-01-02T08:34:05.5+05:30",
            "2027-01-01T23:04:05.5-04:00",
        ];
        let [utc, east, west] = times.map(|text| parse_time(text).ok().unwrap());
        assert_eq!((utc, utc), (east, west));
        assert!(parse_time("tomorrow").is_err());
    }
}
