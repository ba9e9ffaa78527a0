//! `oncevm surface`: everything that a guest can reach. It needs no KVM.

use anyhow::Result;
use oncevm_executor::unstable::{Entry, Section, surface};

use crate::output::print_line;

pub(crate) fn execute(json: bool) -> Result<()> {
    let sections = surface();
    if json {
        return print_line(serde_json::json!({ "sections": sections }));
    }
    for Section { name, summary, entries } in sections {
        print_line(format_args!("{} ({})\n{summary}", name.replace('_', " "), entries.len()))?;
        let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
        for Entry { name, detail } in entries {
            print_line(format!("  {name:width$}  {detail}").trim_end())?;
        }
        print_line("")?;
    }
    Ok(())
}
