//! Query parameters, validated against the route's declaration.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use super::operation::{Operation, Parameter};
use super::problem::Problem;

/// Rejects a parameter that is undeclared, repeated, or required and missing.
pub(crate) struct Query(HashMap<String, String>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Problem> {
        let operation: &Arc<Operation> = head.extensions.get().expect("the router adds it");
        let declared = || operation.parameters.iter().filter(|it| it.location == "query");
        let mut values = HashMap::new();
        for (name, value) in form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()) {
            if declared().all(|parameter| parameter.name != name) {
                return Err(Problem::invalid(&name, "there is no such parameter"));
            }
            if values.insert(name.to_string(), value.into_owned()).is_some() {
                return Err(Problem::invalid(&name, "the parameter is given twice"));
            }
        }
        for Parameter { name, .. } in declared().filter(|it| it.is_required) {
            if values.get(*name).is_none_or(String::is_empty) {
                return Err(Problem::invalid(name, format!("it is required; add ?{name}=VALUE")));
            }
        }
        Ok(Self(values))
    }
}

impl Query {
    pub(crate) fn get(&self, parameter: Parameter) -> Option<String> {
        self.0.get(parameter.name).cloned()
    }

    /// In any letter case. `expected` completes the error, as in "it must be true or false".
    pub(crate) fn parse<T: FromStr>(
        &self,
        parameter: Parameter,
        expected: &str,
    ) -> Result<Option<T>, Problem> {
        let value = self.0.get(parameter.name).map(|text| text.to_lowercase().parse()).transpose();
        value.map_err(|_| Problem::invalid(parameter.name, format!("it must be {expected}")))
    }
}
