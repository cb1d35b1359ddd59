//! Puts the cause of a refusal into words, with the fix for that cause only.

use std::sync::Arc;

use gpuwatch_trace::{Kind, Ordinal};

use super::Case;
use crate::advice::{self, Advice, for_stray, load_on_cpu, stray_cause, uses_torch};
use crate::findings::{Scope, agree, distinct};
use crate::holdings::by_line;
use crate::job::{ProcId, opening_stack};
use crate::ledger::Account;
use crate::words::{self, SECOND, bytes, count, some_of};
use crate::{Cause, Finding, LedgerRow, RowKind, Site, Stack, Standing};

/// Variables that limit a process's GPU memory.
const CAP_VARIABLES: &[&str] = &[
    "MEM_LIMIT",
    "MEMORY_LIMIT",
    "MEM_FRACTION",
    "MEMORY_FRACTION",
];

pub(in crate::findings) struct Explanation {
    /// Completes "rank 0 was refused 2 GiB on GPU 0: ".
    pub headline: String,
    advice: Advice,
    culprit: Option<Culprit>,
}

/// Another line that is to blame.
struct Culprit {
    text: String,
    site: Option<Site>,
    stack: Option<Arc<Stack>>,
}

impl Explanation {
    fn new(
        headline: impl Into<String>,
        why: impl Into<String>,
        fix: impl Into<String>,
        code: Option<String>,
    ) -> Self {
        Self {
            headline: headline.into(),
            advice: Advice::new(why, fix, code),
            culprit: None,
        }
    }

    fn blaming(self, scope: Scope, id: ProcId, stack: Option<&Arc<Stack>>, text: String) -> Self {
        let culprit = stack.map(|_| Culprit {
            text,
            site: scope.site(id, stack),
            stack: stack.cloned(),
        });
        Self { culprit, ..self }
    }

    pub fn apply(self, finding: &mut Finding) {
        if let Some(culprit) = self.culprit {
            let elsewhere = culprit
                .site
                .clone()
                .filter(|site| Some(site) != finding.site.as_ref());
            if elsewhere.is_some() {
                finding.say_at("from", culprit.text, elsewhere);
            }
            (finding.culprit_site, finding.evidence.culprit_stack) = (culprit.site, culprit.stack);
        }
        if !self.advice.why.is_empty() && finding.details.iter().all(|detail| detail.label != "why")
        {
            finding.say("why", self.advice.why);
        }
        finding.advise(self.advice.fix, self.advice.code);
    }
}

/// A lesser cause, in a phrase.
pub(super) fn contribution(cause: Cause, share: u64) -> String {
    let what = match cause {
        Cause::OutsideProcess => "was held by processes outside the job",
        Cause::OtherRanks => "was held by other processes of the job",
        Cause::CheckpointLoad => "was still held from loading a checkpoint",
        Cause::Growth => "had piled up step after step",
        _ => "was cached and unused",
    };
    format!("{} {what} ({cause})", bytes(share))
}

/// Blames processes outside the job.
pub(in crate::findings) fn blame_outsiders(account: &Account) -> Explanation {
    let rows: Vec<&LedgerRow> = account.rows(RowKind::OutsideProcess).collect();
    let held = bytes(account.sum(RowKind::OutsideProcess));
    let headline = match rows.as_slice() {
        [only] => format!("{}, which is not part of this job, held {held}", only.owner),
        _ => format!(
            "{} outside this job held {held}",
            count(rows.len(), "process")
        ),
    };
    let describe = |row: &&LedgerRow| {
        let age = row
            .age_seconds
            .map(|age| format!("started {} earlier", words::duration(age.max(1) * SECOND)));
        let run = row.run.as_ref().map(|run| format!("run {run}"));
        let facts = [
            Some(row.what.clone()).filter(|what| !what.is_empty()),
            age,
            run,
        ];
        format!(
            "{} held {} ({})",
            row.owner,
            bytes(row.bytes),
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        )
    };
    let why = some_of(&rows.iter().map(describe).collect::<Vec<_>>(), 3);
    // By now a pid may be another process's, so the fix looks before it kills.
    let pids: Vec<String> = rows
        .iter()
        .filter(|row| row.command.is_some())
        .filter_map(|row| Some(row.pid?.to_string()))
        .collect();
    let code = match pids.is_empty() {
        true => "nvidia-smi --query-compute-apps=pid,process_name,used_memory --format=csv".into(),
        false => format!("ps -o pid,user,etime,args -p {}", pids.join(",")),
    };
    let them = agree(
        rows.len(),
        "that process if it is",
        "those processes if they are",
    );
    let mut explanation = Explanation::new(
        headline,
        why,
        format!("use a free GPU, or end {them} left over; look first"),
        Some(code),
    );
    explanation.culprit = rows
        .first()
        .filter(|row| row.site.is_some())
        .map(|row| Culprit {
            text: format!("{} allocated most of its share here", row.owner),
            site: row.site.clone(),
            stack: row.stack.clone(),
        });
    explanation
}

fn stray_advice(scope: Scope, id: ProcId, ordinal: Ordinal, stack: Option<&Arc<Stack>>) -> Advice {
    let proc = &scope[id];
    let tid = proc
        .trace
        .gpus
        .get(&ordinal)
        .and_then(|usage| Some(usage.opening.as_ref()?.tid));
    let plain = stack.map(|stack| &**stack);
    let label = &scope.gpus[proc.gpus[&ordinal]].label;
    for_stray(
        &scope,
        id,
        label,
        stray_cause(proc, ordinal, plain, tid),
        plain,
        scope.site(id, stack).as_ref(),
    )
}

/// Blames the job's other processes: their strays if those hold the most, else the sharing.
/// `trespass` is the refused call's stack, if the GPU is not the refused process's own.
pub(in crate::findings) fn blame_job(
    scope: Scope,
    id: ProcId,
    ordinal: Ordinal,
    trespass: Option<Option<&Arc<Stack>>>,
    account: &Account,
) -> Explanation {
    let in_job = |other: ProcId| {
        account
            .rows(RowKind::JobProcess)
            .find(|row| row.process == scope.place_of.get(&other).copied())
    };
    let others: Vec<_> = account
        .others
        .iter()
        .filter(|other| scope.has(other.0) && in_job(other.0).is_some())
        .collect();
    let held = account.sum(RowKind::JobProcess);
    let ids: Vec<ProcId> = others.iter().map(|other| other.0).collect();
    let who = if ids.len() == account.rows(RowKind::JobProcess).count() {
        scope.who(&ids)
    } else {
        "other processes of the job".into()
    };
    let headline = format!("{who} held {} of it", bytes(held));
    let is_stray = |other: &&&(ProcId, Ordinal, u64)| {
        matches!(
            scope[other.0].standing(other.1),
            Standing::Stray | Standing::PeerCopy
        )
    };
    let strays: Vec<_> = others.iter().filter(is_stray).collect();
    let stack_of = |other: ProcId| in_job(other).and_then(|row| row.stack.as_ref());
    if let Some(stack) = trespass {
        let advice = stray_advice(scope, id, ordinal, stack);
        let headline = format!("it is not that process's GPU, and {headline}");
        return Explanation {
            headline,
            advice,
            culprit: None,
        }
        .blaming(scope, id, stack, "it came to this GPU here".into());
    }
    if strays.iter().map(|other| other.2).sum::<u64>() * 2 >= held
        && let Some(&&&(culprit, its_ordinal, _)) = strays.first()
    {
        let ids = distinct(strays.iter().map(|other| other.0));
        // A context that a copy opened is mended at the stray that was copied from.
        let proc = &scope[culprit];
        let source = proc
            .trace
            .used()
            .find(|&(other, _)| proc.standing(other) == Standing::Stray);
        let (its_ordinal, stack) =
            match source.filter(|_| proc.standing(its_ordinal) == Standing::PeerCopy) {
                Some((other, usage)) => (other, opening_stack(proc, usage)),
                None => (its_ordinal, stack_of(culprit)),
            };
        let text = format!("{} came to this GPU by mistake, here", scope.who(&ids));
        let advice = stray_advice(scope, culprit, its_ordinal, stack);
        return Explanation {
            headline,
            advice,
            culprit: None,
        }
        .blaming(scope, culprit, stack, text);
    }
    let fix = "give each process a GPU of its own, or start fewer of them on this one";
    let shared = Explanation::new(
        headline,
        "several processes of the job work on this GPU",
        fix,
        None,
    );
    match others.first() {
        Some(other) => shared.blaming(
            scope,
            other.0,
            stack_of(other.0),
            format!("{} allocated most of its share here", scope.name(other.0)),
        ),
        None => shared,
    }
}

fn memory_cap(scope: Scope, case: &Case) -> Explanation {
    let (trace, account) = (scope[case.id].trace, &case.account);
    let headline = format!(
        "a limit stopped it at {}, though {} was free",
        bytes(case.diagnosis.own),
        bytes(account.free.unwrap_or(0))
    );
    let is_cap = |(name, value): &(&String, &String)| {
        CAP_VARIABLES.iter().any(|part| name.contains(part))
            || value.contains("per_process_memory_fraction")
    };
    let (why, fix) = match (trace.header.env.iter().find(is_cap), account.shown_total) {
        (Some((name, value)), _) => (format!("{name} is set to {value}"), format!("raise or unset {name}, or make the job fit within it")),
        _ if case.refused.record.kind == Kind::Tensor && !case.refused.driver_refused => (
            "PyTorch refused it without asking the driver, as it does at a memory fraction".into(),
            "raise or remove torch.cuda.set_per_process_memory_fraction, or make the job fit within it".into(),
        ),
        (None, shown) => (
            match shown {
                Some(shown) => format!("the process is shown only {} of the GPU", bytes(shown)),
                None => "the driver refused a request that the GPU had room for, as it does under an MPS or container limit".into(),
            },
            "ask the scheduler or device plugin for a larger share of the GPU, or make the job fit within it".into(),
        ),
    };
    Explanation::new(headline, why, fix, None)
}

fn checkpoint(scope: Scope, case: &Case, share: &str) -> Explanation {
    let holders = case.account.ledger.holders.iter();
    let lines = by_line(holders.filter(|holder| {
        holder
            .stack
            .as_ref()
            .is_some_and(|stack| stack.reading.deserialiser)
    }));
    let stack = lines.first().and_then(|line| line.stack.as_ref());
    let code = load_on_cpu(
        stack.map(|stack| &**stack),
        scope.site(case.id, stack).as_ref(),
    );
    Explanation::new(
        format!("it still held {share} from loading a checkpoint"),
        "a checkpoint that is loaded onto the GPU stays there, beside the model, for as long as a variable refers to it",
        "load it to the CPU, and del it once it is applied",
        code,
    )
    .blaming(scope, case.id, stack, "the checkpoint was loaded here".into())
}

fn retained(scope: Scope, case: &Case, share: &str) -> Explanation {
    let Some(pass) = &case.diagnosis.untrained else {
        return unknown(case);
    };
    let caller = Arc::new(Stack::from_frame(pass.caller));
    let line = advice::source(scope.site(case.id, Some(&caller)).as_ref()).map(str::to_owned);
    let whole = |line: &String| {
        !line.ends_with([':', ',', '(', '\\'])
            && line.matches('(').count() == line.matches(')').count()
    };
    let code = format!(
        "with torch.no_grad():\n    {}",
        line.filter(whole).as_deref().unwrap_or("...")
    );
    let why = format!(
        "training had fitted{}; this pass records gradients too, and no backward pass has ever followed it",
        pass.backward_calls.map_or(String::new(), |calls| format!(
            " for {}",
            count(calls as usize, "step")
        ))
    );
    let headline = format!("this forward pass kept {share} of activations for a backward pass");
    Explanation::new(
        headline,
        why,
        "if it only evaluates, turn gradients off around it",
        Some(code),
    )
    .blaming(scope, case.id, Some(&caller), "the pass starts here".into())
}

fn working_set(scope: Scope, case: &Case) -> Explanation {
    let total = bytes(case.account.ledger.total_bytes.unwrap_or(0));
    let headline = format!(
        "its own work does not fit, as it already held {} of {total}",
        bytes(case.diagnosis.own)
    );
    let building = case.stack.is_some_and(|stack| stack.reading.building);
    let fix = match (uses_torch(&scope[case.id]), building) {
        (true, true) => {
            "the model and its optimizer need less precision, sharding over GPUs (FSDP) or a larger GPU"
        }
        (true, false) => {
            "use a smaller batch with gradient accumulation, mixed precision or activation checkpointing, or shard the model"
        }
        (false, _) => {
            "use a smaller batch or model, or a larger GPU; the ledger shows the largest lines"
        }
    };
    Explanation::new(
        headline,
        "no other process, checkpoint, leak or unused cache accounts for the shortfall",
        fix,
        None,
    )
}

fn unknown(case: &Case) -> Explanation {
    let headline = "the evidence shows no clear cause";
    let look = Some("nvidia-smi".to_owned());
    match (
        case.diagnosis.bytes,
        case.account.ledger.total_bytes.and(case.account.free),
    ) {
        (_, None) => Explanation::new(
            headline,
            "the driver did not say how much memory was free",
            "watch the GPU while the job runs",
            look,
        ),
        (Some(share), _) => Explanation::new(
            headline,
            format!(
                "{} of the GPU was in use, and neither the traces nor NVML say by whom",
                bytes(share)
            ),
            "look for other users of the GPU, from the host if this is a container",
            look,
        ),
        (None, _) => Explanation::new(
            headline,
            "no one share of the memory would have made room alone",
            "reduce the largest rows of the ledger",
            None,
        ),
    }
}

pub(super) fn explain(scope: Scope, case: &Case) -> Explanation {
    let (proc, record) = (&scope[case.id], &case.refused.record);
    let share = bytes(case.diagnosis.bytes.unwrap_or(0));
    let settings = proc
        .trace
        .var("PYTORCH_CUDA_ALLOC_CONF")
        .or(proc.trace.var("PYTORCH_ALLOC_CONF"))
        .unwrap_or("");
    match case.diagnosis.cause {
        Cause::TooLarge => Explanation::new(
            format!(
                "that is more than the whole GPU ({})",
                bytes(case.account.ledger.total_bytes.unwrap_or(0))
            ),
            "no freeing would help; a request of this size often comes from a wrong shape or a broadcast",
            "check the sizes at this line, or do the work in pieces",
            None,
        ),
        Cause::MemoryCap => memory_cap(scope, case),
        Cause::OutsideProcess => blame_outsiders(&case.account),
        Cause::OtherRanks => {
            let stray = proc.standing(case.ordinal) == Standing::Stray;
            blame_job(
                scope,
                case.id,
                case.ordinal,
                stray.then_some(case.stack),
                &case.account,
            )
        }
        Cause::CheckpointLoad => checkpoint(scope, case, &share),
        Cause::Growth => {
            let (stack, steps) =
                crate::findings::memory_growth::leading_line(&case.diagnosis.climbs);
            let advice = crate::findings::memory_growth::advice(stack, Kind::Tensor);
            let headline = format!(
                "{share} had piled up over about {}",
                count(steps as usize, "step")
            );
            Explanation {
                headline,
                advice,
                culprit: None,
            }
            .blaming(
                scope,
                case.id,
                stack,
                "most of it was allocated here".into(),
            )
        }
        Cause::CacheStarvesLibrary => {
            let library = proc
                .trace
                .stack(record.site)
                .and_then(|stack| stack.library())
                .unwrap_or("this call");
            let (fix, code) = match uses_torch(proc) {
                true => (
                    "give the cache back just before this call, or make the call before the cache fills",
                    Some("torch.cuda.empty_cache()".into()),
                ),
                false => (
                    "trim the pool with cudaMemPoolTrimTo before this call, or lower its release threshold",
                    None,
                ),
            };
            let why = format!(
                "{library} asks the driver directly, and cannot use memory that the allocator has cached"
            );
            Explanation::new(
                format!("{share} sat unused in the process's own cache"),
                why,
                fix,
                code,
            )
        }
        Cause::Fragmentation => {
            let (fix, code) =
                match settings.contains("expandable_segments:True") || record.kind == Kind::Pool {
                    true => (
                        "allocate long-lived memory first, and pad inputs to a few fixed sizes",
                        None,
                    ),
                    false => (
                        "let the allocator grow and shrink its segments",
                        Some("export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True".into()),
                    ),
                };
            let why = "the unused memory lies between blocks that are still in use, so it can be neither joined nor given back";
            Explanation::new(
                format!("{share} was reserved and unused, but in pieces too small for it"),
                why,
                fix,
                code,
            )
        }
        Cause::RetainedActivations => retained(scope, case, &share),
        Cause::WorkingSet => working_set(scope, case),
        _ => unknown(case),
    }
}
