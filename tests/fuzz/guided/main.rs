//! Runs the check that `FUZZ_TARGET` names under libFuzzer.

#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("reader") => fuzz_checks::reader::check,
        Ok("analysis") => fuzz_checks::analysis::check,
        Ok("line-tables") => fuzz_checks::line_tables::check,
        other => panic!("FUZZ_TARGET is {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHECK(bytes));
