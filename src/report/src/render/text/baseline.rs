//! What changed since the baseline.

use gpuwatch_analysis::{Comparison, Report};

use super::page::Page;
use crate::render::sheet;
use crate::terminal::Ink;

const MOST_ROWS: usize = 8;

pub fn write(page: &mut Page, report: &Report, comparison: &Comparison) {
    let changes = sheet::changes(report, comparison, MOST_ROWS);
    page.heading("Against the baseline");
    for remark in &changes.remarks {
        page.sentence(("  ", Ink::Plain), (remark, Ink::Plain), 2);
    }
    changes
        .tables
        .into_iter()
        .for_each(|table| table.lay_out(page));
}
