//! A finding, as the report has it.

use std::sync::Arc;

use gpuwatch_trace::HolderState;
use serde_json::{Value, json};

use super::FindingId;
use crate::job::{ProcId, Scope};
use crate::memory::holders::Line;
use crate::remedies::blame::Culprit;
use crate::remedies::{Advice, Remedy};
use crate::{Batch, Ledger, NamedHolder, Request, Severity, Site, Stack, TensorGroup};

output! {
    /// One mistake on one GPU. If attempts repeat it, it is listed once, with `evidence.attempts`.
    pub struct Finding {
        /// The kind of finding.
        pub id: FindingId,
        /// Why it happened, for the kinds that have causes.
        pub cause: Option<Cause>,
        /// How much it matters.
        pub severity: Severity,
        /// The UUID of the GPU that it hits.
        pub gpu: Option<String>,
        /// The ranks that are at fault, refused or missing, ascending. A helper stands for its rank.
        pub ranks: Vec<u32>,
        /// Their process ids, ascending.
        pub pids: Vec<u32>,
        /// What the fault costs, or the refused request; null if its size is not known.
        pub bytes: Option<u64>,
        /// The user's line.
        pub site: Option<Site>,
        /// Another line that is to blame for a refusal or a leak: the holder's, where that is known.
        pub culprit_site: Option<Site>,
        /// For `out-of-memory` and `memory-growth`: what keeps the memory, if a census shows it.
        pub holder: Option<NamedHolder>,
        /// For `out-of-memory`: the tensor that was refused, if it was recorded.
        pub request: Option<Request>,
        /// For `out-of-memory`: the like tensors that take the most, the request included.
        pub dominant: Option<TensorGroup>,
        /// What happened, in one sentence.
        pub summary: String,
        /// What to change. If there is code to paste, it comes after the first line.
        #[cfg_attr(feature = "schema", schemars(with = "String"))]
        #[serde(serialize_with = "crate::words::as_text")]
        pub fix: Remedy,
        /// Every way to mend it, the best first. That one is `fix`.
        pub remedies: Vec<Remedy>,
        /// The cost, the reason and other remarks, for people.
        pub details: Vec<Detail>,
        /// What the finding rests on.
        pub evidence: Evidence,
        /// The node, if the finding is about one.
        pub host: Option<String>,
        /// The latest attempt in which it happened.
        pub attempt: u32,
        /// When it happened.
        pub at_us: Option<u64>,
        /// An index into the report's `gpus`.
        #[serde(skip)]
        pub gpu_index: Option<usize>,
        /// Indices into the report's `processes`.
        #[serde(skip)]
        pub processes: Vec<usize>,
        /// Whether an `out-of-memory` error tells a reader of the same leak.
        #[serde(skip)]
        pub is_told: bool,
        /// For `out-of-memory`: what the refused step was given.
        #[serde(skip)]
        pub batch: Option<Batch>,
    }

    /// A labelled remark on a finding.
    pub struct Detail {
        /// One word, such as `cost`, `why` or `note`.
        #[cfg_attr(feature = "schema", schemars(with = "String"))]
        pub label: Label,
        /// The remark.
        pub text: String,
        /// A line of code that it speaks of.
        pub site: Option<Site>,
    }

    /// What a finding rests on. Its other fields depend on the finding's id.
    #[derive(Default)]
    pub struct Evidence {
        /// The whole stack at `site`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stack: Option<Arc<Stack>>,
        /// The whole stack at `culprit_site`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub culprit_stack: Option<Arc<Stack>>,
        /// Who held the GPU's memory at a refusal.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ledger: Option<Ledger>,
        /// The rest.
        #[serde(flatten)]
        pub facts: serde_json::Map<String, Value>,
    }
}

words! {
    /// What a remark is about.
    pub enum Label {
        Cost = "cost", Why = "why", From = "from", Also = "also", Note = "note", Seen = "seen",
        Held = "held", Then = "then", Next = "next", Last = "last", When = "when", Who = "who",
        Size = "size", Host = "host", Doing = "in", Need = "need", What = "what",
    }
}

/// One of the words in [`FindingId::causes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Cause(pub &'static str);

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.0)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Cause {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Cause".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let all = crate::words::distinct(FindingId::ALL.iter().flat_map(|id| id.causes()));
        schemars::json_schema!({
            "description": "The causes of findings.",
            "type": "string",
            "enum": all,
        })
    }
}

impl Finding {
    /// Sets its line, and its moment from a time in that process's trace.
    pub(super) fn locate(&mut self, scope: Scope, id: ProcId, stack: Option<&Arc<Stack>>, t: u64) {
        (self.site, self.evidence.stack) = (scope.site(id, stack), stack.cloned());
        let moment = scope[id].offset_us + t.min(scope[id].trace.progress.t);
        self.at_us = Some(moment).filter(|_| scope[id].run == scope.run);
    }

    pub(super) fn set_cause(&mut self, word: &'static str) {
        self.cause = Some(Cause(word));
    }

    pub(super) fn say(&mut self, label: Label, text: impl Into<String>) {
        self.say_at(label, text, None);
    }

    pub(super) fn say_at(&mut self, label: Label, text: impl Into<String>, site: Option<Site>) {
        let text = text.into();
        self.details.push(Detail { label, text, site });
    }

    /// Adds an object's fields to the evidence.
    pub(super) fn facts(&mut self, object: Value) {
        if let Value::Object(fields) = object {
            self.evidence.facts.extend(fields);
        }
    }

    /// Puts the largest lines in the evidence.
    pub(super) fn list_sites(&mut self, lines: &[Line]) {
        let site = |line: &Line| json!({"site": line_of(line.stack.as_ref()), "bytes": line.bytes});
        self.facts(json!({"sites": Vec::from_iter(lines.iter().take(10).map(site))}));
    }

    /// Names another line that is to blame.
    pub(super) fn blame(&mut self, culprit: Option<Culprit>) {
        let Some(Culprit { text, site, stack }) = culprit else {
            return;
        };
        if site.is_some() && site != self.site {
            self.say_at(Label::From, text, site.clone());
        }
        (self.culprit_site, self.evidence.culprit_stack) = (site, stack);
    }

    /// Names what keeps the memory. Its line is the one to change.
    pub(super) fn held_by(&mut self, holder: Option<NamedHolder>) {
        if let Some(holder) = &holder
            && let Some(site) = &holder.site
        {
            let text = match holder.record.state {
                HolderState::Handled => "this line runs inside the except block".into(),
                HolderState::Replaced => "this line has yet to replace it".into(),
                HolderState::Cache => "the cache is this function's".into(),
                _ if holder.record.link.is_some() => "this line closes the cycle".into(),
                _ => format!(
                    "this line stores into `{}`",
                    holder.name.trim_end_matches("[*]")
                ),
            };
            let is_shown = [&self.site, &self.culprit_site].contains(&&Some(site.clone()));
            if !is_shown {
                self.say_at(Label::Held, text, Some(site.clone()));
            }
            if self.culprit_site.as_ref() != Some(site) {
                (self.culprit_site, self.evidence.culprit_stack) = (Some(site.clone()), None);
            }
        }
        self.holder = holder;
    }

    /// Gives the reason and the fix.
    pub(super) fn explain(&mut self, advice: Advice) {
        self.say(Label::Why, advice.why);
        self.fix = advice.fix;
    }

    /// Makes `fix` the first of the remedies, once the finding is described.
    pub(super) fn list_remedies(&mut self) {
        if self.remedies.is_empty() && !self.fix.text.is_empty() {
            self.remedies.push(self.fix.clone());
        }
        for remedy in self
            .remedies
            .iter_mut()
            .filter(|remedy| remedy.id.is_empty())
        {
            remedy.id = self.cause.map_or(self.id.as_str(), |cause| cause.0);
        }
        self.fix = self.remedies.first().cloned().unwrap_or_default();
    }

    /// Gives the fix alone.
    pub(super) fn advise(&mut self, action: impl AsRef<str>, code: Option<String>) {
        self.fix = Remedy::new(action, code);
    }
}

/// The user's line in a stack, to tell one mistake from another.
pub(super) fn line_of(stack: Option<&Arc<Stack>>) -> Option<Site> {
    stack?.site()
}
