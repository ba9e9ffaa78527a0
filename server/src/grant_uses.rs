//! Records each use of a grant in the audit log and the trace.

use std::io;
use std::sync::Arc;

use oncevm_executor::{Stage, Use};
use serde_json::{Value, json};

use crate::audit::AuditLog;
use crate::telemetry::Otlp;

/// If the audit record cannot be written, the use is refused.
pub(crate) fn recorder(
    audit: Option<Arc<AuditLog>>,
    otlp: Option<Arc<Otlp>>,
) -> impl Fn(&Use) -> io::Result<()> {
    move |used| {
        let details = details(used);
        if let Some(audit) = &audit {
            audit.grant_use(used, &details)?;
        }
        if let Some(otlp) = &otlp {
            otlp.grant_use(used, &details);
        }
        Ok(())
    }
}

fn details(used: &Use) -> Value {
    let Use { number, kind, grant, target, .. } = used;
    let decision = |reason: Option<&str>| {
        json!({
            "number": number, "kind": kind, "grant": grant, "target": target,
            "allowed": reason.is_none(), "reason": reason,
        })
    };
    match used.stage {
        Stage::Refused { reason, .. } => decision(Some(reason)),
        Stage::Ended { sent, received, elapsed, address, status, problem, .. } => json!({
            "number": number, "sent_bytes": sent, "received_bytes": received,
            "ms": elapsed.as_millis() as u64, "address": address, "status": status,
            "problem": problem,
        }),
        Stage::Withdrawn => json!({"number": number, "kind": kind, "grant": grant}),
        _ => decision(None),
    }
}
