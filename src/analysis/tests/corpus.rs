//! Replays the traces of real PyTorch jobs in `tests/corpus`, and compares each report with the
//! case's right answer. `scripts/record-corpus` records them again.
//!
//! `CASE=NAME` in the environment prints the first finding of each case whose name starts so.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use gpuwatch_analysis::{
    Finding, Input, Observed, Report, Severity, Shared, SourceLine, Surroundings, Trace, analyse,
};
use gpuwatch_trace::{Reader, Record};
use serde::Deserialize;
use serde_json::{Value, json};

/// A case's right answer. What it leaves out is not checked. All but `problems` and `never` are
/// about the first finding. In `holder`, `*` at either end is any text, and "" is no holder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    /// Every error and warning, as `id` or `id:cause`.
    problems: Option<Vec<String>>,
    /// That of an `out-of-memory` error.
    cause: Option<String>,
    holder: Option<String>,
    /// The kind of the dominant group; "" for none.
    kind: Option<String>,
    /// The first remedy's id, and a part of its text or code.
    remedy: Option<String>,
    fix: Option<String>,
    /// A part of the line that is to blame.
    line: Option<String>,
    #[serde(default)]
    says: Vec<String>,
    #[serde(default)]
    never: Vec<String>,
    /// Whether `CASE.fixed` was recorded too. It must end well, and be quiet.
    #[serde(default)]
    twin: bool,
}

#[derive(Default)]
struct Recorded {
    traces: BTreeMap<String, Vec<Trace>>,
    sources: BTreeMap<String, String>,
}

struct Replay<'a> {
    sources: &'a BTreeMap<String, String>,
    now: u64,
    redacts: bool,
}

impl Surroundings for Replay<'_> {
    fn now_unix_us(&self) -> u64 {
        self.now
    }

    fn source(&self, _: Option<&str>, file: &str, line: u32) -> Option<SourceLine> {
        let text = self.sources.get(file)?.lines().nth(line as usize - 1)?;
        Some(SourceLine {
            text: text.into(),
            modified_unix_us: None,
        })
    }

    fn redacts(&self) -> bool {
        self.redacts
    }
}

impl Recorded {
    fn read(archive: &Path) -> Self {
        let packed = std::fs::read(archive).expect("scripts/record-corpus makes it");
        let mut text = String::new();
        let mut decoder = ruzstd::decoding::StreamingDecoder::new(&packed[..]).unwrap();
        decoder.read_to_string(&mut text).unwrap();
        let (traces, sources) = text.split_at(text.find("{\"ev\": \"source\"").unwrap());

        let (mut all, mut case, shared) = (Self::default(), String::new(), Shared::new(8));
        for item in Reader::new(traces.as_bytes()) {
            match item.unwrap().content.unwrap() {
                Record::Process(header) => {
                    case = header.boot_id.clone().unwrap();
                    let trace = Trace::new(*header, &Arc::clone(&shared));
                    all.traces.entry(case.clone()).or_default().push(trace);
                }
                record => (all.traces.get_mut(&case).unwrap().last_mut().unwrap()).push(record),
            }
        }
        for line in sources.lines() {
            let mut source: BTreeMap<String, String> = serde_json::from_str(line).unwrap();
            let mut take = |key| source.remove(key).unwrap();
            all.sources.insert(take("file"), take("text"));
        }
        all
    }

    fn report(&self, case: &str, redacts: bool) -> Report {
        let traces = (self.traces.get(case)).unwrap_or_else(|| panic!("{case} is not recorded"));
        let observed = Observed::default();
        let inputs = Vec::from_iter(traces.iter().map(|trace| Input { trace, observed }));
        let replay = Replay {
            sources: &self.sources,
            now: traces.iter().map(Trace::last_line_unix_us).max().unwrap(),
            redacts,
        };
        analyse(&inputs, None, &replay).unwrap()
    }
}

/// The characters in two lines of 100 columns, less an indent and what wrapping leaves unused.
const TWO_LINES: usize = 188;

fn problems(report: &Report) -> Vec<String> {
    let loud = report
        .findings
        .iter()
        .filter(|it| it.severity > Severity::Note);
    let name = |it: &Finding| match it.cause {
        Some(cause) => format!("{}:{cause}", it.id),
        None => it.id.to_string(),
    };
    loud.map(name).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start) && !name.is_empty(),
        _ => name == pattern,
    }
}

/// What a finding says to people.
fn words(finding: &Finding) -> String {
    let details = finding
        .details
        .iter()
        .map(|it| format!("{}: {}", it.label, it.text));
    let remedies = finding.remedies.iter().map(|it| {
        let code = it.code.as_deref().unwrap_or("");
        format!("{}: {}\n{code}", it.id, it.sentence())
    });
    let holder = finding
        .holder
        .iter()
        .map(|it| format!("holder: {}", it.name));
    let lines = [finding.summary.clone()]
        .into_iter()
        .chain(details)
        .chain(remedies);
    Vec::from_iter(lines.chain(holder)).join("\n")
}

/// What a report decides, without the names in which it says it.
fn decisions(report: &Report) -> Value {
    let each = report.findings.iter().map(|it| {
        let remedies = Vec::from_iter(it.remedies.iter().map(|one| (one.id, one.enough)));
        json!([it.id, it.cause, it.severity, it.bytes, remedies])
    });
    each.collect()
}

/// The ways in which a report is not the right answer.
fn faults(report: &Report, answer: &Answer) -> Vec<String> {
    let mut faults = Vec::new();
    let mut check =
        |what: &str, wanted: &Option<String>, got: &str, test: fn(&str, &str) -> bool| {
            if let Some(wanted) = wanted.as_ref().filter(|wanted| !test(wanted, got)) {
                faults.push(format!("{what} should be {wanted:?}, and is {got:?}"));
            }
        };
    let (equal, within) = (|a: &str, b: &str| a == b, |a: &str, b: &str| b.contains(a));
    let found = problems(report);
    let wanted = answer.problems.as_ref().map(|all| all.join(" "));
    check("problems", &wanted, &found.join(" "), |wanted, got| {
        let (wanted, got) = (wanted.split(' '), got.split(' '));
        let is_it =
            |(wanted, got): (&str, &str)| got == wanted || got.split(':').next() == Some(wanted);
        wanted.clone().count() == got.clone().count() && wanted.zip(got).all(is_it)
    });
    let refusal = answer
        .cause
        .as_ref()
        .map(|it| format!("out-of-memory:{it}"));
    check("cause", &refusal, found.first().map_or("", |it| it), equal);

    let first = report.findings.first();
    let json = serde_json::to_value(first).unwrap();
    let text = |pointer| json.pointer(pointer).and_then(Value::as_str).unwrap_or("");
    check("holder", &answer.holder, text("/holder/name"), matches);
    check("kind", &answer.kind, text("/dominant/kind"), equal);
    check("remedy", &answer.remedy, text("/remedies/0/id"), equal);
    check("fix", &answer.fix, text("/fix"), within);
    let blamed = match text("/culprit_site/source") {
        "" => text("/site/source"),
        culprit => culprit,
    };
    check("line", &answer.line, blamed, within);
    let said = first.map(words).unwrap_or_default();
    for phrase in &answer.says {
        check("a phrase", &Some(phrase.clone()), &said, within);
    }
    let everything = serde_json::to_string(&(&report.findings, &report.censuses)).unwrap();
    let said = answer.never.iter().filter(|it| everything.contains(*it));
    faults.extend(said.map(|phrase| format!("it says {phrase:?}")));
    let headlines = report.groups.iter().map(|group| {
        let lead = report.lead(group);
        format!("{}[{}]: {}", lead.severity, lead.id, group.summary)
    });
    let long = headlines.filter(|it| it.chars().count() > TWO_LINES);
    faults.extend(long.map(|it| format!("a headline is over two lines: {it}")));
    faults
}

fn replay(name: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
    let recorded = Recorded::read(&folder.join(format!("{name}.jsonl.zst")));
    let manifest = std::fs::read_to_string(folder.join(format!("{name}.toml"))).unwrap();
    let manifest: Value = toml::from_str(&manifest).unwrap();
    let mut wrong = Vec::new();
    for (case, own) in manifest["cases"].as_object().unwrap() {
        let mut keys = manifest["defaults"].as_object().unwrap().clone();
        keys.extend(own.as_object().unwrap().clone());
        keys.retain(|key, _| !["function", "arguments", "gpu_mib", "env"].contains(&&**key));
        let answer: Answer = serde_json::from_value(keys.into()).unwrap();

        let report = recorded.report(case, false);
        let mut faults = faults(&report, &answer);
        if decisions(&recorded.report(case, true)) != decisions(&report) {
            faults.push("redaction changes the findings".into());
        }
        if answer.twin {
            let twin = recorded.report(&format!("{case}.fixed"), false);
            let has_failed = twin.processes.iter().any(|it| it.exit_status > Some(0));
            if has_failed || !problems(&twin).is_empty() {
                faults.push(format!("its twin is not quiet: {:?}", problems(&twin)));
            }
        }
        let said = report.findings.first().map(words).unwrap_or_default();
        if !faults.is_empty() {
            wrong.push(format!("{case}: {}\n{said}\n", faults.join("; ")));
        }
        if std::env::var("CASE").is_ok_and(|start| case.starts_with(&start)) {
            println!("{case}: {said}\n");
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

macro_rules! corpus {
    ($($name:ident)*) => {
        $(#[test] fn $name() { replay(stringify!($name)) })*

        #[test]
        fn every_manifest_is_replayed() {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
            for entry in folder.read_dir().unwrap() {
                let file = entry.unwrap().file_name().into_string().unwrap();
                let name = file.split('.').next().unwrap();
                assert!([$(stringify!($name)),*].contains(&name), "{file}");
            }
        }
    };
}

corpus! { examples common_mistakes public_reports more_reports memory_shapes loops tensor_kinds advice libraries }
