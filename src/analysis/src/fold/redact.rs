//! Copies of traces without host names, user names, directories or arguments.
//!
//! The rules read these copies, so no sentence that they write can hold what was taken out. Runs
//! and roles are worked out first, from the originals.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::{Nvml, Process, ProcessInfo};

use super::Trace;
use crate::job::claim::launcher_in;
use crate::words::file_name;
use crate::{Frame, Stack};

const HIDDEN: &str = "redacted";

/// Variables that hold settings of the driver or an allocator, and no name.
const SETTINGS: &[&str] = &["CUDA_", "NVIDIA_", "PYTORCH_", "XLA_", "CUPY_"];

pub(crate) struct Redactor {
    hosts: HashMap<String, String>,
    /// Host and user names in lower case, which may also be part of a file's or a function's name.
    names: BTreeSet<String>,
    /// By the address of the original, so that what was shared stays shared.
    stacks: HashMap<usize, Arc<Stack>>,
    frames: HashMap<usize, Arc<Frame>>,
}

impl Redactor {
    /// Hosts are numbered in the order of `traces`.
    pub fn new<'a>(traces: impl Iterator<Item = &'a Trace>) -> Self {
        let (mut hosts, mut names) = (HashMap::default(), BTreeSet::new());
        for Process { host, user, .. } in traces.map(Trace::header) {
            if let Some(host) = host {
                let alias = format!("host-{}", hosts.len() + 1);
                hosts.entry(host.clone()).or_insert(alias);
            }
            let short = host.as_deref().and_then(|host| host.split('.').next());
            let own = [host.as_deref(), short, user.as_deref()]
                .into_iter()
                .flatten();
            names.extend(
                own.filter(|name| !name.is_empty())
                    .map(str::to_ascii_lowercase),
            );
        }
        Self {
            hosts,
            names,
            stacks: HashMap::default(),
            frames: HashMap::default(),
        }
    }

    pub fn trace(&mut self, trace: &Trace) -> Trace {
        let mut copy = trace.clone();
        copy.header = self.header(&trace.header);
        copy.frames = Default::default();
        for stack in copy.stacks.values_mut() {
            *stack = self.stack(stack);
        }
        for detail in copy.gaps.values_mut() {
            *detail = self.name(&without_paths(detail));
        }
        for usage in copy
            .gpus
            .values_mut()
            .map(|usage| &mut **usage)
            .chain([&mut copy.off_gpu])
        {
            let refused = usage
                .refusals
                .iter_mut()
                .map(|refused| &mut refused.record.nvml);
            let opened = usage.opening.iter_mut().map(|context| &mut context.nvml);
            let failed = usage
                .failed_opening
                .iter_mut()
                .map(|failed| &mut failed.0.nvml);
            for Nvml { processes, .. } in refused.chain(opened).chain(failed).flatten() {
                for local in processes
                    .iter_mut()
                    .flatten()
                    .filter_map(|process| process.local.as_mut())
                {
                    *local = self.other_process(local);
                }
            }
        }
        copy
    }

    /// Every field is named, so that a new one cannot pass unseen.
    fn header(&self, header: &Process) -> Process {
        let value = |name: &str, value: &String| {
            let numeric =
                name != "GPUWATCH_RUN" && !name.ends_with("_ID") && value.parse::<i64>().is_ok();
            let plain = numeric || SETTINGS.iter().any(|start| name.starts_with(start));
            if plain {
                without_paths(value)
            } else {
                HIDDEN.to_owned()
            }
        };
        Process {
            host: header
                .host
                .as_ref()
                .and_then(|host| self.hosts.get(host).cloned()),
            ancestors: header
                .ancestors
                .iter()
                .map(|above| self.other_process(above))
                .collect(),
            uid: None,
            user: None,
            cwd: None,
            exe: header.exe.as_deref().map(|exe| self.name(file_name(exe))),
            name: header.name.as_deref().map(|name| self.thread(name)),
            command: self.command(&header.command),
            env: header
                .env
                .iter()
                .map(|(name, text)| (name.clone(), value(name, text)))
                .collect(),
            format: header.format,
            version: header.version.clone(),
            commit: header.commit.clone(),
            id: header.id.clone(),
            unix_us: header.unix_us,
            boot_us: header.boot_us,
            boot_id: header.boot_id.clone(),
            pid_ns: header.pid_ns,
            pid: header.pid,
            start_ticks: header.start_ticks,
            session: header.session,
            rank: header.rank,
            python: header.python.clone(),
            forked_from: header.forked_from.clone(),
            heartbeat_ms: header.heartbeat_ms,
        }
    }

    fn other_process(&self, process: &ProcessInfo) -> ProcessInfo {
        ProcessInfo {
            name: process.name.as_deref().map(|name| self.thread(name)),
            command: self.command(&process.command),
            ..*process
        }
    }

    /// An interpreter or a launcher keeps its name. Any other word may be a title that says anything.
    fn command(&self, command: &[String]) -> Vec<String> {
        let Some(first) = command.first() else {
            return Vec::new();
        };
        let program = match first.split_once("::") {
            Some((prefix @ ("ray" | "VLLM" | "sglang"), _)) => format!("{prefix}::{HIDDEN}"),
            _ if is_python(file_name(first)) => file_name(first).to_owned(),
            _ => "<program>".to_owned(),
        };
        let launcher = command
            .iter()
            .take(4)
            .find(|word| launcher_in(std::slice::from_ref(word)).is_some());
        let mut words = vec![program];
        words.extend(launcher.map(|word| file_name(word).to_owned()));
        words.extend((command.len() > words.len()).then(|| "<arguments>".to_owned()));
        words
    }

    /// A thread has its program's name, cut short, unless a library gave it another.
    fn thread(&self, name: &str) -> String {
        let known = ["pt_", "cuda", "nccl", "NCCL", "gloo"]
            .iter()
            .any(|start| name.starts_with(start));
        if known || is_python(name) {
            self.name(name)
        } else {
            HIDDEN.to_owned()
        }
    }

    /// A name without any host's or user's in it. A short one counts only as a whole word.
    fn name(&self, name: &str) -> String {
        let lower = name.to_ascii_lowercase();
        let letter_at = |at: usize| {
            lower
                .as_bytes()
                .get(at)
                .is_some_and(u8::is_ascii_alphanumeric)
        };
        let mut hidden = vec![false; name.len()];
        for private in &self.names {
            for (start, found) in lower.match_indices(private.as_str()) {
                let end = start + found.len();
                if found.len() > 4 || !letter_at(start.wrapping_sub(1)) && !letter_at(end) {
                    hidden[start..end].fill(true);
                }
            }
        }
        let mut plain = String::new();
        for (at, character) in name.char_indices() {
            if !hidden[at] {
                plain.push(character);
            } else if at == 0 || !hidden[at - 1] {
                plain.push_str(HIDDEN);
            }
        }
        plain
    }

    fn stack(&mut self, stack: &Arc<Stack>) -> Arc<Stack> {
        let key = Arc::as_ptr(stack).addr();
        if !self.stacks.contains_key(&key) {
            let mut copy = Stack::clone(stack);
            for frame in copy.python.iter_mut().chain(&mut copy.native) {
                *frame = self.frame(frame);
            }
            copy.thread = copy.thread.map(|thread| self.thread(&thread));
            copy.reading.library = copy.reading.library.map(|library| self.name(&library));
            self.stacks.insert(key, Arc::new(copy));
        }
        Arc::clone(&self.stacks[&key])
    }

    fn frame(&mut self, frame: &Arc<Frame>) -> Arc<Frame> {
        let key = Arc::as_ptr(frame).addr();
        if !self.frames.contains_key(&key) {
            let public = frame.file.as_deref().map(public_part);
            let in_torch = public
                .as_ref()
                .is_some_and(|file| file.starts_with("site-packages/torch/"));
            let name = |name: &str| {
                if in_torch {
                    name.to_owned()
                } else {
                    self.name(name)
                }
            };
            let copy = Frame {
                function: frame.function.as_deref().map(name),
                file: public.as_deref().map(name),
                library: frame
                    .library
                    .as_deref()
                    .map(|library| name(file_name(library))),
                line: frame.line,
                offset: frame.offset,
                generated: frame.generated,
            };
            self.frames.insert(key, Arc::new(copy));
        }
        Arc::clone(&self.frames[&key])
    }
}

fn is_python(name: &str) -> bool {
    let version = name.strip_prefix("python");
    version.is_some_and(|version| {
        version
            .chars()
            .all(|c| c.is_ascii_digit() || matches!(c, '.' | 't'))
    })
}

/// A source file from its package's root or the standard library's; any other by its name alone.
fn public_part(file: &str) -> String {
    let within = |marks: &[&str]| {
        marks
            .iter()
            .find_map(|mark| Some(file.rsplit_once(mark)?.1))
    };
    if let Some(rest) = within(&["site-packages/", "dist-packages/"]) {
        format!("site-packages/{rest}")
    } else if let Some(rest) = within(&["/lib/python3", "/lib64/python3"]) {
        format!("/lib/python3{rest}")
    } else if file.starts_with("<frozen ") || matches!(file, "<string>" | "<stdin>") {
        file.to_owned()
    } else if file.starts_with('<') {
        "<code>".to_owned()
    } else {
        file_name(file).to_owned()
    }
}

/// A path may have spaces in it, so everything from its first word to its last goes.
fn without_paths(text: &str) -> String {
    let Some((first, last)) = text.find('/').zip(text.rfind('/')) else {
        return text.to_owned();
    };
    let start = text[..first].rfind(' ').map_or(0, |space| space + 1);
    let end = text[last..]
        .find(' ')
        .map_or(text.len(), |space| last + space);
    format!("{}<path>{}", &text[..start], &text[end..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_hidden_only_as_a_whole_word() {
        let mut redactor = Redactor::new([].into_iter());
        redactor.names.extend(["ann".into(), "orion".into()]);
        assert_eq!(redactor.name("planner_Ann.py"), "planner_redacted.py");
        assert_eq!(redactor.name("éOrionNet"), "éredactedNet");
    }

    #[test]
    fn a_path_with_spaces_goes_whole() {
        assert_eq!(
            without_paths("cannot write /home/a b/c: full"),
            "cannot write <path> full"
        );
    }
}
