//! Why something happened and what to change, where several findings give the same advice.

pub(crate) mod blame;
pub(crate) mod code;
pub(crate) mod growth;
pub(crate) mod holder;
pub(crate) mod plan;
pub(crate) mod pool;
pub(crate) mod rewrite;
pub(crate) mod settings;
pub(crate) mod stray;

use std::fmt;

use crate::Basis;
use crate::memory::need::Need;
use crate::words::bytes;

output! {
    /// What to change.
    pub struct Remedy {
        /// What sort of change it is. One with no name of its own has its finding's cause or id.
        pub id: &'static str,
        /// One line.
        pub text: String,
        /// Code to paste.
        pub code: Option<String>,
        /// By how much it lowers the peak; null if the trace cannot tell.
        pub saves_bytes: Option<u64>,
        /// Whether that is only a lower bound, as the job died before a whole pass was seen.
        pub at_least: bool,
        /// Whether it alone would have made room; null if the trace cannot tell.
        pub enough: Option<bool>,
        /// How `saves_bytes` is known.
        pub basis: Basis,
        /// For a smaller batch or input: what to divide its size by.
        pub divide_by: Option<f64>,
    }
}

impl Default for Remedy {
    fn default() -> Self {
        Self::new("", None)
    }
}

impl Remedy {
    pub(crate) fn new(text: impl AsRef<str>, code: Option<String>) -> Self {
        Self {
            id: "",
            text: text.as_ref().replace('\n', " "),
            code,
            saves_bytes: None,
            at_least: false,
            enough: None,
            basis: Basis::Estimated,
            divide_by: None,
        }
    }

    pub(crate) fn named(self, id: &'static str) -> Self {
        Self { id, ..self }
    }

    /// Its saving is only a lower bound.
    pub(crate) fn at_least(self) -> Self {
        let at_least = true;
        Self { at_least, ..self }
    }

    /// With what a step needs before and after it.
    pub(crate) fn weighed(self, before: &Need, after: &Need) -> Self {
        Self {
            saves_bytes: Some(before.figure().saturating_sub(after.figure())).filter(|&n| n > 0),
            at_least: !before.whole,
            enough: after.fits(),
            ..self
        }
    }

    /// Such as "saves about 2.0 GiB".
    pub fn saving(&self) -> Option<String> {
        let about = match (self.at_least, self.basis) {
            (true, _) => "at least ",
            (_, Basis::Measured) => "",
            _ => "about ",
        };
        Some(format!("saves {about}{}", bytes(self.saves_bytes?)))
    }

    /// The sentence for people, with its figures, and a colon if code follows it.
    pub fn sentence(&self) -> String {
        let enough = match self.enough {
            Some(true) => ", which is enough",
            Some(false) => ", which is not enough alone",
            None => "",
        };
        let saves = self.saving().map(|saves| format!(" ({saves}{enough})"));
        let colon = if self.code.is_some() { ":" } else { "" };
        format!("{}{}{colon}", self.text, saves.unwrap_or_default())
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.code.iter().try_for_each(|code| write!(f, ":\n{code}"))
    }
}

/// A reason, and its remedy.
#[derive(Default)]
pub(crate) struct Advice {
    pub why: String,
    pub fix: Remedy,
}

impl Advice {
    pub fn new(why: impl Into<String>, action: impl AsRef<str>, code: Option<String>) -> Self {
        let (why, fix) = (why.into(), Remedy::new(action, code));
        Self { why, fix }
    }
}
