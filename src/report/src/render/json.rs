//! The report for scripts. `docs/json-report.md` describes it.

use std::io::{self, Write};

use gpuwatch_analysis::{Report, Run, SCHEMA};

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The answer to `--list-runs`.
pub fn write_runs(runs: &[Run], out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(
        &mut *out,
        &serde_json::json!({"schema": SCHEMA, "runs": runs}),
    )?;
    writeln!(out)
}
