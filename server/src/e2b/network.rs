//! What a sandbox may reach, and what a program that reached nothing is told.

use oncevm_executor::Sandbox;
use serde::Deserialize;

use super::wire::{Others, refuse_others, unsupported};
use crate::http::Problem;

const EVERYTHING: &str = "0.0.0.0/0";
/// What resolvers, HTTP clients and the images' own package commands say without a network.
const SYMPTOMS: [&str; 8] = [
    "Could not resolve",
    "EAI_AGAIN",
    "ENOTFOUND",
    "Name or service not known",
    "Network is unreachable",
    "Temporary failure in name resolution",
    "Temporary failure resolving",
    "has no network",
];
const HINT: &str = "oncevm: this sandbox has no network. Unless it was started without internet \
                    access, the service's operator can grant some: add [grants.NAME] with egress = \
                    [\"HOST\", ...] to the configuration, and NAME to the tenant's grants.\n";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    pub(super) allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub(super) allow_internet_access: Option<bool>,
    deny_out: Option<Vec<String>>,
    /// Ports on the guest's loopback are the only ones that it has.
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl Network {
    /// Whether the sandbox is to have no grants. Any finer rule is the operator's to make.
    pub(super) fn denies_all(&self) -> Result<bool, Problem> {
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("hiding localhost's ports with exposeLocalhostPorts"));
        }
        let advice = "; the operator's grants decide what a sandbox reaches";
        refuse_others("network.", &self.others)
            .map_err(|it| Problem::new(it.kind, it.detail + advice))?;
        let denied = self.deny_out.as_deref().unwrap_or_default();
        if !denied.is_empty() && denied.iter().all(|it| it != EVERYTHING) {
            let problem = format!("oncevm supports only {EVERYTHING}{advice}");
            return Err(Problem::invalid("network.denyOut", problem));
        }
        Ok(!denied.is_empty() || self.allow_internet_access == Some(false))
    }
}

/// A last line for the standard error of a program that has failed, if this output says why.
pub(super) fn hint(sandbox: &Sandbox, output: &str) -> Option<&'static str> {
    (sandbox.grants().is_empty() && SYMPTOMS.iter().any(|it| output.contains(it))).then_some(HINT)
}
