//! What stops a command.

use std::process::ExitCode;

use crate::terminal;

/// Why there is no report: bad usage or no readable trace. The program exits with status 2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub message: String,
    /// Further lines: particulars, and what to do.
    pub hints: Vec<String>,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            hints: Vec::new(),
        }
    }

    /// Prints the failure on stderr.
    pub fn complain(&self) {
        terminal::complain(&format!("error: {}", self.message));
        self.hints
            .iter()
            .for_each(|hint| terminal::complain(&format!("  {hint}")));
    }
}

/// A command's exit status. A failure is printed, and is status 2.
pub fn finish(outcome: Result<ExitCode, Failure>) -> ExitCode {
    outcome.unwrap_or_else(|failure| {
        failure.complain();
        ExitCode::from(2)
    })
}
