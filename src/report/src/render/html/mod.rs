//! The report as one page that needs no network.
//!
//! Nothing from a trace is written as markup. It travels as JSON, and the page's script makes text
//! nodes of it.

mod census;
mod charts;
mod data;
mod findings;
mod fit;
mod ledger;
mod nodes;
mod parts;
mod stacks;

use std::io::{self, Write};

use gpuwatch_analysis::Report;

use super::text;
use crate::terminal::{Style, clean};

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; ",
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n",
    "<title>gpuwatch</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>\n",
    include_str!("vendor/uplot/uPlot.min.css"),
    include_str!("page/page.css"),
    "</style>\n<body>\n",
);

const SCRIPTS: &str = concat!(
    "<script>\n/* uPlot\n\n",
    include_str!("vendor/uplot/LICENSE"),
    "*/\n",
    include_str!("vendor/uplot/uPlot.iife.min.js"),
    "</script>\n<script>\n\"use strict\";\n",
    include_str!("page/common.js"),
    include_str!("page/address.js"),
    include_str!("page/findings.js"),
    include_str!("page/census.js"),
    include_str!("page/ledger.js"),
    include_str!("page/fit.js"),
    include_str!("page/bands.js"),
    include_str!("page/chart.js"),
    include_str!("page/memory.js"),
    include_str!("page/nodes.js"),
    include_str!("page/grid.js"),
    include_str!("page/flame.js"),
    include_str!("page/sites.js"),
    include_str!("page/main.js"),
    "</script>\n</html>\n",
);

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    // Some CI servers show their artefacts with scripts turned off.
    let mut plain = Vec::new();
    text::write(report, &Style::plain(), &mut plain)?;
    if report.redacted {
        writeln!(plain, "This report is redacted.")?;
    }
    for reason in &report.failed_gates {
        writeln!(plain, "gpuwatch: {}", clean(reason))?;
    }
    let plain = String::from_utf8_lossy(&plain)
        .replace('&', "&amp;")
        .replace('<', "&lt;");
    // Without `<`, nothing in the data can end its element.
    let data = data::page(report).to_string().replace('<', "\\u003c");
    writeln!(out, "{HEAD}<noscript><pre>{plain}</pre></noscript>")?;
    write!(
        out,
        "<script id=\"data\" type=\"application/json\">{data}</script>\n{SCRIPTS}"
    )
}
