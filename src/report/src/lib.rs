//! What `gpuwatch-report` and `gpuwatch` share: loading traces, and rendering the analysis.

#![deny(unsafe_code)]

pub mod cli;
pub mod doctor;
mod gate;
mod library;
mod load;
mod output;
pub mod render;
pub mod run;
pub mod terminal;
pub mod top;
mod view;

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
