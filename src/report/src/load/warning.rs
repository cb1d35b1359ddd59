//! Trouble with files, and how it is said.

use std::collections::HashMap;

use gpuwatch_analysis::words::count;

const MOST_ON_STDERR: usize = 10;

/// Trouble with one file.
#[derive(Clone)]
pub(super) struct Warning {
    pub file: String,
    /// Completes a sentence that starts with the file's name and a colon.
    pub problem: String,
}

/// Numbers the files, and drops the reasons in brackets, which can quote a line.
pub(super) fn redact(warnings: &mut [Warning]) {
    let mut numbers = HashMap::new();
    for Warning { file, problem } in warnings {
        let next = numbers.len() + 1;
        *file = format!("file {}", numbers.entry(file.clone()).or_insert(next));
        if let Some(start) = problem.find(" (") {
            let end = problem.rfind(')').filter(|&end| end > start);
            problem.replace_range(start..end.map_or(problem.len(), |end| end + 1), "");
        }
    }
}

/// As many warnings as stderr should get, and the count of the rest.
pub fn first_few(warnings: &[String]) -> impl Iterator<Item = String> {
    let (first, rest) = warnings.split_at(warnings.len().min(MOST_ON_STDERR));
    let more = (!rest.is_empty()).then(|| format!("and {}", count(rest.len(), "more warning")));
    first.iter().cloned().chain(more)
}
